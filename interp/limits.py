"""The largest inputs that are accepted. All are far above real use, and are checked before memory is taken."""

MB = 10**6
TABLE_BYTES = 200 * MB  # of a file, and of a workbook once unpacked
SETTINGS_BYTES = 10 * MB  # of a study file, a recipe, a model's config.json or a run's manifest
NESTING = 32
ROWS = 1_000_000  # of a table; also the most prompts or pairs that can be asked for
VARIANTS = 1_000_000  # of a user's sweep; a model of 8 billion parameters has under half as many neurons
VALUES = 200_000_000  # that one sweep measures: prompts × variants × metrics
CONTROLS = 10_000
SHOTS = 10_000
STEPS = 10**12  # of training
COLUMNS = 10_000
CELL_CHARACTERS = 100_000
PIXELS = 150_000_000
GRAPH_TOKENS = 1_024  # of the prompt of an attribution graph
GRAPH_ANSWERS = 100
GRAPH_SPLITS = 200  # relations, or attention scores, that one graph splits into pairs

LAYERS = 1_000
WIDTH = 2**20  # of the residual stream, an MLP or a head
HEADS = 4_096
VOCABULARY = 2**24  # float32 holds every id below this exactly
CONTEXT = 2**24
TRAINED_PARAMETERS = 20 * 10**9
