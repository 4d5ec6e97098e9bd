"""The identity-rule study: its analyses, its seven claims and its report."""
