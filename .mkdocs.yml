site_name: partialf
site_dir: build/site
theme: readthedocs
nav:
  - index.md
  - data.md
  - f-tests.md
  - errors.md
  - screening.md
  - selection.md
  - many-models.md
  - interactions.md
  - genetics.md
  - genetic-studies.md
  - resampling.md
  - saving.md
  - large-data.md
  - gpu.md
  - pipelines.md
  - cli.md
  - equivalents.md
  - accuracy.md
  - performance.md
  - reference.md
  - contributing.md
  - changelog.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
