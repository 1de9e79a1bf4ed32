c_sources += files(
  'adapter.c',
  'connect.c',
  'keys.c',
  'library.c',
  'plan.c',
  'queue_pair.c',
  'rail.c',
  'region.c',
  'slices.c',
  'verbs.c',
)
