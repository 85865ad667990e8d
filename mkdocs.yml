site_name: cbopt
site_description: A JAX library for networks that must keep learning
site_dir: build/site
use_directory_urls: false  # Pages then open as files too; search needs a server.
strict: true
exclude_docs: site/
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
hooks: [docs/site/pages.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 1
            separate_signature: true
            show_root_heading: true
            show_source: false
            show_bases: false
            line_length: 80

# pages.py adds the README, the notebooks, the examples, and a reference page for each public name.
nav:
  - Home: index.md
  - Learn from a stream:
      - An optimizer with no learning rate: lifelong.md
      - A model in service: guides/service.md
  - Keep an optimizer and cure it:
      - In five minutes: start.md
      - A first tour: notebooks/first_tour.md
      - Your own model: notebooks/your_own_model.md
      - Is my network losing plasticity?: health.md
      - How plastic works: plastic.md
      - Units: units.md
      - Continual backprop: continual-backprop.md
      - The other methods: other-methods.md
      - Reinforcement learning: guides/reinforcement-learning.md
      - Continual and language-model training: guides/continual-training.md
      - Trainers, devices and checkpoints: pipelines.md
      - Results: results.md
  - Keep what was learnt: keeping.md
  - Train faster:
      - Optimizers: optimizers.md
      - Low precision: guides/low-precision.md
      - Coming from optax, torch or Burn: guides/coming-from.md
      - Speed: performance.md
  - Reference:
      - All names, and the command line: interface.md
      - Glossary: glossary.md
      - Changelog: changelog.md
  - Internals:
      - Architecture: architecture.md
