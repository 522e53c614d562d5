//! Compiles the C++ bridge against libtorch, with its CUDA parts only where libtorch has CUDA.

mod link;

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
    build.cpp(true).std("c++17").opt_level(1).files(["bridge/runtime.cpp", "bridge/collective.cpp", "bridge/gpu.cpp"]);
    build.include("bridge").define("USE_DISTRIBUTED", None).define("USE_C10D_GLOO", None);
    let mut system_headers = vec![include.join("torch/csrc/api/include"), include];
    if lib.join("libtorch_cuda.so").exists() {
        build.define("USE_C10D_NCCL", None);
        let nvidia = torch.with_file_name("nvidia");
        system_headers.extend(["cu13/include", "cu13/include/cccl", "nccl/include"].map(|path| nvidia.join(path)));
        if !nvidia.join("cu13/include/crt").exists() {
            println!(
                "cargo::error=CUDA's headers are incomplete; run `pip install 'nvidia-cuda-cccl==13.0.*' 'nvidia-cuda-crt==13.0.*'`"
            );
            return;
        }
        println!("cargo:rustc-link-lib=c10_cuda");
    }
    for folder in system_headers {
        build.flag("-isystem").flag(folder);
    }
    if lib.join("libgomp.so.1").exists() {
        // at::parallel_for is a template, so the bridge itself must speak OpenMP to reach libtorch's threads.
        build.flag("-fopenmp");
        println!("cargo:rustc-link-lib=gomp");
    }
    build.compile("stagger_bridge");
}
