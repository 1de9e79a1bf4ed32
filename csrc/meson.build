compiler = meson.get_compiler('c')
c_includes = include_directories('.', '../include')
c_arguments = [
  '-D_GNU_SOURCE',
  '-DPYXFER_VERSION="@0@"'.format(meson.project_version()),
  '-fno-semantic-interposition',
  '-Wshadow',
  '-Wmissing-prototypes',
]
# Both are part of libc since glibc 2.34.
c_dependencies = [dependency('threads'), compiler.find_library('dl', required: false)]

c_sources = []
foreach layer : ['base', 'topology', 'memory', 'transport', 'control', 'batch', 'loop', 'completion', 'context', 'rail', 'session', 'initiator', 'target', 'engine', 'api']
  subdir(layer)
endforeach

symbol_map = meson.current_source_dir() / 'api/pyxfer.map'
libpyxfer = shared_library(
  'pyxfer',
  c_sources,
  soversion: '1',
  install: true,
  include_directories: c_includes,
  c_args: c_arguments,
  dependencies: c_dependencies,
  # nodelete: a name lookup that was given up on may still be running in the library.
  link_args: ['-Wl,--version-script=' + symbol_map, '-Wl,-z,nodelete'],
  link_depends: symbol_map,
)
