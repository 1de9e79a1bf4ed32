project(
  'pyxfer',
  'c',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>=1.1',
  default_options: ['c_std=c11', 'warning_level=2', 'buildtype=release'],
)

subdir('csrc')
