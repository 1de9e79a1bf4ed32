project(
  'pyxfer',
  'c',
  version: '1.1.0',
  license: 'Apache-2.0',
  meson_version: '>=1.1',
  default_options: ['c_std=c11', 'warning_level=2', 'buildtype=release'],
)

summary = 'Batched reads and writes between the registered memory of processes'

subdir('csrc')

if get_option('wheel')
  python = import('python').find_installation(pure: true)
  install_subdir(
    'pyxfer',
    install_dir: python.get_install_dir(),
    install_tag: 'python-runtime',
  )
  custom_target(
    input: ['tools/generate_abi.py', 'include/pyxfer.h', 'include/pyxfer_private.h'],
    output: '_abi.py',
    command: [python, '@INPUT@', '@OUTPUT@'],
    install: true,
    install_dir: python.get_install_dir() / 'pyxfer',
    install_tag: 'python-runtime',
  )
  # A wheel keeps what C programs need in one folder, beside the package.
  install_data('include/pyxfer.h', install_dir: get_option('libdir') / 'include')
  configure_file(
    input: 'tools/pyxfer.pc.in',
    output: 'pyxfer.pc',
    configuration: {'VERSION': meson.project_version(), 'SUMMARY': summary},
    install_dir: get_option('libdir') / 'pkgconfig',
  )
else
  install_headers('include/pyxfer.h')
  import('pkgconfig').generate(libpyxfer, description: summary)
endif
