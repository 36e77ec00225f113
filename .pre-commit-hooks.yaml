# Give the generator's options under `args:`. See docs/build-integration.md.
- id: gen-functionalization
  name: regenerate functionalization kernels
  description: Bring the generated kernels up to date with their schemas.
  entry: gen-functionalization
  language: python
  pass_filenames: false
  require_serial: true
  files: \.(ya?ml|jinja|j2|py|cpp|h|manifest\.json)$

- id: gen-functionalization-check
  name: check functionalization kernels
  description: Fail, and write nothing, if the generated kernels are out of date.
  entry: gen-functionalization --check
  language: python
  pass_filenames: false
  require_serial: true
  files: \.(ya?ml|jinja|j2|py|cpp|h|manifest\.json)$
