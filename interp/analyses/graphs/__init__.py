"""Attribution graphs, which explain one answer by the features that lead to it."""
