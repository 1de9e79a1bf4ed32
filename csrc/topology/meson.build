c_sources += files('choose.c', 'gid.c', 'matrix.c', 'pci.c', 'report.c', 'sysfs.c')
