site_name: lightning-ckpt-hooks
strict: true
theme: {name: readthedocs, highlightjs: false}
exclude_docs: "*.py"
markdown_extensions: [tables, fenced_code]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Manual:
      - index.md
      - preemption.md
      - best-model.md
      - relaunch.md
      - large-models.md
      - warnings.md
      - switching.md
  - Look up:
      - reference.md
      - command-line.md
      - configs.md
      - guarantees.md
      - performance.md
  - For contributors:
      - architecture.md
      - seams.md
      - format.md
