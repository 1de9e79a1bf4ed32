//! Finds the library through pkg-config.

use std::process::Command;

fn main() {
    let output = Command::new("pkg-config")
        .args(["--variable=libdir", "pyxfer"])
        .output()
        .expect("pkg-config must be installed");
    assert!(output.status.success(), "set PKG_CONFIG_PATH to the folder of pyxfer.pc");
    let folder = String::from_utf8_lossy(&output.stdout);
    println!("cargo:rerun-if-env-changed=PKG_CONFIG_PATH");
    println!("cargo:rustc-link-arg={}/libpyxfer.so.1", folder.trim());
    println!("cargo:rustc-link-arg=-Wl,-rpath,{}", folder.trim());
}
