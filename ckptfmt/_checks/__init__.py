"""Looking at checkpoints without changing them.

- `inspect`, `diff`, `fingerprint`: describe one, compare two, and digest one's weights.
- `validate`: runs the `container_checks`, `value_checks`, `schema_checks` and `resume_checks`,
  each of which yields `findings`.
- `schema`: what a schema file states. `schema_reader` and `schema_writer` go to and from its text,
  in which `name_ranges` keep repeated layers short.
"""
