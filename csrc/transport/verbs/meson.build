c_sources += files(
  'adapter.c',
  'connect.c',
  'fork.c',
  'keys.c',
  'library.c',
  'memlock.c',
  'plan.c',
  'queue_pair.c',
  'rail.c',
  'region.c',
  'slices.c',
  'verbs.c',
)
