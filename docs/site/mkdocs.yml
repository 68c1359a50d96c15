site_name: jaxltl
site_description: Multi-agent reinforcement learning with temporal-logic goals, end to end in JAX
docs_dir: content # build.py fills it, with the repository's layout.
use_directory_urls: false # The site then also opens from the file system.

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [style.css]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            extensions: [docstrings.py]
            filters: ["!^_", "^__call__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.arithmatex: { generic: true, inline_syntax: [dollar], block_syntax: [dollar] }
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 2 }

validation:
  invalid_links: true
  invalid_link_anchors: true

nav:
  - Getting started:
      - Overview: README.md
      - Tutorial: docs/tutorial.md
      - docs/concepts.md
      - examples/README.md
  - Defining a game:
      - docs/goals.md
      - docs/notations.md
      - docs/tasks.md
      - docs/task-files.md
      - docs/environments.md
      - docs/interop.md
      - docs/pettingzoo.md
  - Training:
      - docs/learners.md
      - docs/q-learning.md
      - docs/nash-q.md
      - docs/nash-vi.md
      - docs/counterfactual-replay.md
      - docs/extending.md
  - Verification and synthesis:
      - docs/verification.md
      - docs/counterexamples.md
      - docs/hindsight.md
      - docs/synthesis.md
      - docs/coalitions.md
      - docs/ranking.md
      - docs/export.md
  - Experiments:
      - docs/runs.md
      - docs/monitoring.md
      - docs/sweeps.md
      - docs/reports.md
  - Reference:
      - Overview: docs/reference.md
      - docs/reference/commands.md
      - docs/reference/settings.md
      - API:
          - Index: docs/reference/api.md
          - docs/reference/goals.md
          - docs/reference/games.md
          - docs/reference/adapters.md
          - docs/reference/training.md
          - docs/reference/verification.md
          - docs/reference/experiments.md
  - Measurements:
      - docs/results.md
      - docs/benchmarks.md
  - The reference implementation:
      - docs/differences.md
      - docs/reference-files.md
      - docs/numbering.md
  - Development:
      - CONTRIBUTING.md
      - docs/architecture.md
      - CHANGELOG.md
