"""How often the family-wise test fires, and intervals cover, under a true null with correlated directions."""

from tests.nulls import coverage, familywise_error

REPEATS = 2000

if __name__ == "__main__":
    for studentised, statistic in ((False, "mean"), (True, "t")):
        together, apart = familywise_error(REPEATS, studentised)
        print(f"Maximum of the {statistic}: fires {together:.1%}; {apart:.1%} if a set's directions flip apart")
    for name, share in coverage(REPEATS).items():
        print(f"95% interval of a {name}: covers {share:.1%}")
