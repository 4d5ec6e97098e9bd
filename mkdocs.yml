site_name: interp
site_description: Mechanistic interpretability for Dual Attention Transformers, GPT-2 and their relatives
use_directory_urls: false # so that the pages also open straight from disk
hooks: [docs/site_hooks.py]
watch: [README.md, models, interp]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: /models/ # the cards, which models/README.md lists

theme:
  name: material
  font: false # web fonts would need a network
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [site.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { returns_multiple_items: false }
            docstring_section_style: list
            extensions: [docs/fenced_examples.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - recipes.md
  - concepts.md
  - Look inside a model:
      - loading.md
      - models.md
      - explorer.md
      - relations.md
      - Bundled and published models: models/README.md
      - vision.md
  - Script an experiment:
      - sweeps.md
      - edits.md
      - fitting.md
      - generation.md
      - grids.md
      - presets.md
      - data.md
      - statistics.md
      - mechanisms.md
      - circuits.md
  - Read activations:
      - harvests.md
      - probes.md
      - lenses.md
      - features.md
      - graphs.md
  - Make a figure:
      - figures.md
  - The study:
      - Methods: methods.md
      - results.md
  - Train models:
      - training.md
      - comparisons.md
  - Reference:
      - commands.md
      - API:
          - api/index.md
          - api/models.md
          - api/sweeps.md
          - api/analyses.md
          - api/results.md
          - api/tasks.md
          - api/training.md
          - api/errors.md
      - performance.md
      - development.md
      - changelog.md
