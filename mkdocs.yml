site_name: kelpiex
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: "*.py"
plugins:
  - search
nav:
  - index.md
  - getting-started.md
  - opening-runs.md
  - quality.md
  - sensor.md
  - timing.md
  - pair-source.md
  - pairs.md
  - imaging.md
  - own-measurements.md
  - events.md
  - report.md
  - campaigns.md
  - batch-systems.md
  - windows.md
  - archive.md
  - from-dapkel.md
  - raw-format.md
  - results-format.md
  - archive-format.md
  - performance.md
  - limits.md
  - architecture.md
  - api.md
