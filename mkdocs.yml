site_name: dscrf-jax
use_directory_urls: false
theme:
  font: false
  features: [content.code.copy, navigation.sections, navigation.indexes, search.highlight]
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - admonition
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_root_toc_entry: false
            show_source: false
nav:
  - index.md
  - tutorial.md
  - choosing.md
  - Guides:
      - corpora.md
      - annotations.md
      - time-series.md
      - error-analysis.md
      - forced-alignment.md
  - Tagging and classification:
      - command.md
      - estimators.md
      - switching.md
      - export.md
      - pytorch.md
      - formats.md
      - plots.md
      - scaling.md
      - serving.md
  - Research:
      - functions.md
      - research.md
      - method.md
      - generative.md
  - Notebooks:
      - notebooks/first_tagger.md
      - notebooks/flax_head.md
      - notebooks/the_paper.md
      - notebooks/language_id.md
  - Other systems:
      - speech.md
      - translation.md
      - images.md
      - ngram.md
  - Reference:
      - results.md
      - data.md
      - glossary.md
      - references.md
  - API:
      - api.md
      - api/dscrf_jax.md
      - api/chain.md
      - api/model.md
      - api/training.md
      - api/optim.md
      - api/nn.md
      - api/torch.md
      - api/batching.md
      - api/features.md
      - api/io.md
      - api/metrics.md
      - api/scorers.md
      - api/criteria.md
      - api/generative.md
      - api/ngram.md
      - api/speech.md
      - api/translation.md
      - api/vision.md
      - api/plots.md
