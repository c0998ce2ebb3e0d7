//! Stands in for the peephole crate until that is in the workspace.
#![allow(dead_code, reason = "it has no passes to read the options")]

#[derive(Default)]
pub enum Level {
    #[default]
    Speed,
    Size,
}
#[derive(Default)]
pub struct Options {
    pub level: Level,
    pub target: ebpf_ir::Target,
    pub only: Option<Vec<String>>,
    pub skip: Vec<String>,
    pub keep: Vec<String>,
    pub leave: Vec<String>,
    pub set: Vec<(String, i128)>,
    pub fuel: Option<usize>,
    pub check: bool,
}
pub struct Function {
    pub name: String,
    pub kept: Option<ebpf_ir::Opaque>,
}
pub struct Pass {
    pub name: &'static str,
    pub rewrites: usize,
    pub slots_saved: i64,
}
#[derive(Default)]
pub struct Report {
    pub changed: bool,
    pub functions: Vec<Function>,
    pub passes: Vec<Pass>,
}
pub fn optimize(_: &mut ebpf_ir::Object, _: &Options) -> Result<Report, String> {
    Ok(Report::default())
}
pub fn passes() -> impl Iterator<Item = (&'static str, &'static str)> {
    std::iter::empty()
}
