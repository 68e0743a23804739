fn main() -> std::process::ExitCode {
    quorumd::main()
}
