c_sources += files('choose.c', 'distance.c', 'gid.c', 'matrix.c', 'pci.c', 'port.c', 'report.c', 'sysfs.c')
