fn main() -> std::process::ExitCode {
    stagger_launch::main()
}
