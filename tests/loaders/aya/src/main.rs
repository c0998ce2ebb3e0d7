//! Loads an object with aya, and runs a program on packets. See `../README.md`.

use std::error::Error;
use std::{env, io};

use aya::programs::Xdp;
use aya::{EbpfLoader, TestRun, TestRunOptions};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [object, program, variable @ ..] = &arguments[..] else {
        return Err("too few arguments".into());
    };
    let (mut loader, value): (_, u16);
    loader = EbpfLoader::new();
    if let [name, text] = variable {
        value = text.parse()?;
        loader.override_global(name, &value, true);
    }
    let mut loaded = loader.load_file(object)?;
    let program: &mut Xdp = loaded.program_mut(program).ok_or("no such program")?.try_into()?;
    program.load()?;
    for line in io::stdin().lines() {
        let (packet, mut out) = (hex::decode(line?)?, [0; 512]);
        let options = TestRunOptions {
            data_in: Some(&packet),
            data_out: Some(&mut out),
            ..Default::default()
        };
        let run = program.test_run(options)?;
        println!("{} {}", run.return_value, hex::encode(&out[..run.data_size_out as usize]));
    }
    Ok(())
}
