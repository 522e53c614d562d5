//! The back end for CPUs: Triton's interpreter runs the kernels' source in a Python process. For each launch, the
//! tensors are copied into a file that both processes map, and back.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail};
use memmap2::MmapMut;
use serde_json::{Value, json};
use stagger_common::pulse;
use tch::{Device, Tensor};

use super::launch::{Argument, Backend, Launch};
use super::variants::Variant;
use crate::device::simulated;
use crate::{bridge, python};

macro_rules! sources {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../../kernels/", $name, ".py")))),*] };
}
const SOURCES: [(&str, &str); 17] = sources!(
    "interpret",
    "declare",
    "attention",
    "convolution",
    "delta_chunks",
    "delta_gradients",
    "delta_heads",
    "delta_steps",
    "extend",
    "gate",
    "grouped",
    "logits",
    "norm",
    "quantized",
    "rotary",
    "routing",
    "rows"
);

/// Tensors lie at least this far apart in the file, so that an access past the end of one hits no other.
const GAP: usize = 1 << 16;
/// Only pieces that changed are copied back, since a kernel only reads most of its tensors.
const PIECE: usize = 4096;

pub struct Interpreter;

/// It ends with this process, when its standard input closes, and removes its folder.
struct Python {
    child: Child,
    replies: BufReader<ChildStdout>,
    file: File,
    memory: MmapMut,
}

/// Threads that launch at the same time each have a process of their own.
static IDLE: Mutex<Vec<Python>> = Mutex::new(Vec::new());

fn idle() -> MutexGuard<'static, Vec<Python>> {
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn with_python(work: impl FnOnce(&mut Python) -> Result<()>) -> Result<()> {
    let waiting = idle().pop();
    let mut python = waiting.map_or_else(start_another, Ok)?;
    let result = work(&mut python);
    idle().push(python);
    result
}

fn start_another() -> Result<Python> {
    let library = bridge::library();
    let torch = Path::new(&library).ancestors().nth(2).context("libtorch is not in a PyTorch folder")?;
    let command = python::beside(torch);
    let needs = format!("`--kernels interpreted` needs triton and numpy<2.4 in {:?}", command.get_program());
    Python::start(command).context(needs)
}

/// Starts a process, unless one is waiting.
pub fn start() -> Result<()> {
    with_python(|_| Ok(()))
}

impl Python {
    fn start(mut command: Command) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("stagger-kernels-").tempdir()?;
        for (name, source) in SOURCES {
            std::fs::write(folder.path().join(format!("{name}.py")), source)?;
        }
        let file = File::create_new(folder.path().join("memory"))?;
        file.set_len(GAP as u64)?;
        command.arg(folder.path().join("interpret.py")).arg(folder.path()).env("TRITON_INTERPRET", "1");
        // In a group of its own it gets no Ctrl-C, and the step that it is in can end.
        let mut child = command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let replies = BufReader::new(child.stdout.take().expect("it is piped"));
        let mut python = Self { child, replies, memory: bridge::map_shared(&file)?, file };
        python.reply()?;
        let _ = folder.keep();
        Ok(python)
    }

    fn reply(&mut self) -> Result<()> {
        let mut line = String::new();
        self.replies.read_line(&mut line)?;
        match serde_json::from_str::<Option<String>>(&line).context("the interpreter has ended")? {
            Some(error) => bail!(error),
            None => Ok(()),
        }
    }

    fn make_room(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.memory.len() {
            self.file.set_len(bytes.next_power_of_two() as u64)?;
            self.memory = bridge::map_shared(&self.file)?;
        }
        Ok(())
    }
}

/// Memory that holds one or more overlapping tensors, and where its copy starts in the file.
struct Stretch {
    addresses: Range<usize>,
    offset: usize,
}

fn addresses(tensor: &Tensor) -> Range<usize> {
    let last: i64 = tensor.size().iter().zip(tensor.stride()).map(|(size, stride)| (size - 1) * stride).sum();
    let start = tensor.data_ptr() as usize;
    start..start + (last as usize + 1) * tensor.kind().elt_size_in_bytes()
}

fn lay_out(arguments: &[Argument]) -> Vec<Stretch> {
    let mut all: Vec<Range<usize>> = arguments.iter().filter_map(Argument::tensor).map(addresses).collect();
    all.sort_by_key(|addresses| addresses.start);
    let mut stretches = Vec::<Stretch>::new();
    for addresses in all {
        match stretches.last_mut() {
            Some(last) if addresses.start < last.addresses.end => {
                last.addresses.end = last.addresses.end.max(addresses.end);
            }
            last => {
                let offset = last.map_or(0, |last| last.in_file().end).next_multiple_of(PIECE) + GAP;
                stretches.push(Stretch { addresses, offset });
            }
        }
    }
    stretches
}

impl Stretch {
    fn in_file(&self) -> Range<usize> {
        self.offset..self.offset + self.addresses.len()
    }
}

fn describe(grid: [u32; 3], arguments: &[Argument], variant: &Variant, stretches: &[Stretch]) -> Value {
    let value = |argument: &Argument| match *argument {
        Argument::Int(value) => json!(value),
        Argument::Float(value) => json!(value),
        Argument::Tensor(tensor) => {
            let address = tensor.data_ptr() as usize;
            let stretch = stretches.iter().find(|stretch| stretch.addresses.contains(&address));
            json!(stretch.map(|stretch| stretch.offset + (address - stretch.addresses.start)))
        }
    };
    let arguments: Vec<_> = arguments.iter().map(|one| (one.type_and_bits().0, value(one))).collect();
    let bounds: Vec<_> = stretches.iter().flat_map(|stretch| [stretch.offset, stretch.in_file().end]).collect();
    let Variant { kernel, constants, .. } = variant;
    json!({"kernel": kernel, "constants": constants, "grid": grid, "arguments": arguments, "bounds": bounds})
}

impl Backend for Interpreter {
    fn run(&self, launch: &Launch, variant: &'static Variant) -> Result<()> {
        assert_eq!(launch.device(), Device::Cpu);
        // A graph keeps the scalars, and is given the tensors again each time.
        let scalar = |argument: &Argument| match *argument {
            Argument::Int(value) => Some(Argument::Int(value)),
            Argument::Float(value) => Some(Argument::Float(value)),
            Argument::Tensor(_) => None,
        };
        let (grid, scalars) = (launch.grid, Vec::from_iter(launch.arguments.iter().map(scalar)));
        simulated::launch(&Vec::from_iter(launch.arguments.iter().filter_map(Argument::tensor)), move |tensors| {
            let mut tensors = tensors.iter().map(Argument::Tensor);
            let arguments = Vec::from_iter(scalars.iter().filter_map(|scalar| scalar.or_else(|| tensors.next())));
            with_python(|python| interpret(python, grid, &arguments, variant))
        })
    }
}

#[allow(unsafe_code)]
fn interpret(python: &mut Python, grid: [u32; 3], arguments: &[Argument], variant: &Variant) -> Result<()> {
    pulse::beat();
    let stretches = lay_out(arguments);
    python.make_room(stretches.last().map_or(0, |last| last.in_file().end))?;
    // SAFETY: a stretch lies within the one storage of its tensors, which the arguments keep alive. No two overlap,
    // and the tensors' owner is blocked in this call.
    let bytes = |Stretch { addresses, .. }: &Stretch| unsafe {
        std::slice::from_raw_parts_mut(addresses.start as *mut u8, addresses.len())
    };
    for stretch in &stretches {
        python.memory[stretch.in_file()].copy_from_slice(bytes(stretch));
    }
    let line = format!("{}\n", describe(grid, arguments, variant, &stretches));
    python.child.stdin.as_ref().expect("it is piped").write_all(line.as_bytes())?;
    python.reply()?;
    for stretch in &stretches {
        let pieces = bytes(stretch).chunks_mut(PIECE).zip(python.memory[stretch.in_file()].chunks(PIECE));
        pieces.filter(|(own, result)| own != result).for_each(|(own, result)| own.copy_from_slice(result));
    }
    Ok(())
}
