c_sources += files(
  'batch.c',
  'listing.c',
  'region.c',
  'resolve.c',
  'slicing.c',
)
