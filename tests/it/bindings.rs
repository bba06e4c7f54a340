//! kernels/abi.rs is committed, so that building needs no libclang. This keeps it true to the header.

#[test]
fn the_committed_bindings_are_those_of_the_header() {
    let generated = bindgen::builder()
        .header("kernels/cclscope/abi.h")
        .allowlist_file(".*cclscope/abi.h")
        .blocklist_function(".*")
        .prepend_enum_name(false)
        .derive_default(true)
        .layout_tests(false)
        .generate_comments(false)
        .formatter(bindgen::Formatter::Prettyplease)
        .disable_header_comment()
        .raw_line("// Generated from cclscope/abi.h: CCLSCOPE_TEST_BLESS=1 cargo test bindings")
        .generate()
        .expect("bindgen needs libclang: run tests/setup")
        .to_string();
    if std::env::var_os("CCLSCOPE_TEST_BLESS").is_some() {
        std::fs::write("kernels/abi.rs", &generated).unwrap();
    }
    assert_eq!(std::fs::read_to_string("kernels/abi.rs").unwrap(), generated);
}
