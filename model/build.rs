//! Compiles the C++ bridge against libtorch, with its CUDA parts only where libtorch has CUDA, and the GPU's kernels
//! to PTX, where that PyTorch came with Triton.

mod link;
#[path = "src/python.rs"]
mod python;

use std::path::{Path, PathBuf};

const LIBTORCH_VERSION: &str = "2.11.0";

fn main() {
    link::main();
    println!("cargo:rerun-if-changed=bridge");
    let lib = link::libtorch_lib();
    let torch = lib.parent().expect("lib is inside libtorch");
    let include = torch.join("include");
    let header = std::fs::read_to_string(include.join("torch/headeronly/version.h")).unwrap_or_default();
    if !header.contains(&format!("\"{LIBTORCH_VERSION}\"")) {
        let found = header.split('"').nth(1).unwrap_or("an older version");
        println!(
            "cargo::error={} holds PyTorch {found}, and Stagger needs {LIBTORCH_VERSION}; unset LIBTORCH and run scripts/setup",
            torch.display()
        );
        return;
    }

    println!("cargo:rustc-env=STAGGER_LIBTORCH={LIBTORCH_VERSION}");

    let mut build = cc::Build::new();
    let files = ["runtime", "collective", "gpu", "kernels", "simulated"].map(|name| format!("bridge/{name}.cpp"));
    build.cpp(true).std("c++17").opt_level(1).files(files);
    build.include("bridge").define("USE_DISTRIBUTED", None).define("USE_C10D_GLOO", None);
    let mut system_headers = vec![include.join("torch/csrc/api/include"), include];
    let has_cuda = lib.join("libtorch_cuda.so").exists();
    if has_cuda {
        build.define("USE_C10D_NCCL", None);
        let nvidia = torch.with_file_name("nvidia");
        system_headers.extend(["cu13/include", "cu13/include/cccl", "nccl/include"].map(|path| nvidia.join(path)));
        if !nvidia.join("cu13/include/crt").exists() {
            println!(
                "cargo::error=CUDA's headers are incomplete; run `pip install 'nvidia-cuda-cccl==13.0.*' 'nvidia-cuda-crt==13.0.*'`"
            );
            return;
        }
    }
    for folder in system_headers {
        build.flag("-isystem").flag(folder);
    }
    build.compile("stagger_bridge");
    if has_cuda {
        // After the bridge, since GNU ld drops a library that nothing before it has needed.
        println!("cargo:rustc-link-lib=c10_cuda");
    }
    compile_kernels(torch);
}

/// Writes `kernels.rs`, which embeds each variant and their list.
fn compile_kernels(torch: &Path) {
    println!("cargo:rerun-if-changed=kernels");
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    let folder = out.join("ptx");
    let _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir(&folder).expect("the build folder can be written");
    if torch.with_file_name("triton").exists() {
        let mut command = python::beside(torch);
        command.arg("kernels/compile.py").arg(&folder).env_remove("TRITON_INTERPRET");
        command.env("TRITON_CACHE_DIR", out.join("triton")).env("TRITON_DISABLE_LINE_INFO", "1");
        assert!(command.status().is_ok_and(|status| status.success()), "cannot compile the kernels with {command:?}");
    } else {
        std::fs::write(folder.join("variants.json"), "[]").expect("the build folder can be written");
    }
    let files = (0..).map(|index| folder.join(format!("{index}.ptx"))).take_while(|file| file.exists());
    let ptx: String = files.map(|file| format!("include_str!({file:?}),")).collect();
    let list = folder.join("variants.json");
    let code = format!("const LIST: &str = include_str!({list:?});\nconst PTX: &[&str] = &[{ptx}];\n");
    std::fs::write(out.join("kernels.rs"), code).expect("the build folder can be written");
}
