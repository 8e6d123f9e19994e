//! Finds out what a grammar costs by compiling it in a child process, which can be stopped where a thread cannot.
//!
//! llguidance limits the grammar that it makes, and not the work of making it. References with keywords beside them,
//! products of `anyOf`, patterns and property counts each let kilobytes of schema take gigabytes or hours.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::sync::OnceLock;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use halfbyte_core::chat::GrammarCompiler;
use serde::{Deserialize, Serialize};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};
use tokio::io::AsyncWriteExt;

/// The subcommand by which a server runs its own program for a trial. It takes a number for [`run_trial`].
pub const TRIAL_COMMAND: &str = "try-grammar";
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// More than a stack can grow between two polls.
const STACK_MARGIN_BYTES: usize = 256 << 20;

/// See [`set_launcher`].
static LAUNCHER: OnceLock<(PathBuf, Vec<OsString>)> = OnceLock::new();

/// What compiling may cost.
pub struct Budget {
    /// Resident memory, which counts the stack too.
    pub bytes: usize,
    pub cpu_time: Duration,
    /// How many grammars may be compiled at once.
    pub places: usize,
}

/// A grammar is tried within each in turn, so that an ordinary one never waits for a costly one to end.
pub const BUDGETS: [Budget; 2] = [
    Budget { bytes: 48 << 20, cpu_time: Duration::from_millis(250), places: 4 },
    Budget { bytes: 384 << 20, cpu_time: Duration::from_secs(10), places: 1 },
];

#[derive(Serialize, Deserialize)]
pub enum Verdict {
    Compiles,
    Faulty(String),
    OverBudget,
}

/// Why a grammar that is over every budget is refused.
pub fn too_costly() -> String {
    let [.., largest] = BUDGETS;
    let cost = format!("compiling it takes over {} MiB or {:?}", largest.bytes >> 20, largest.cpu_time);
    format!("{cost}; simplify it, with fewer keywords beside `$ref`, fewer combined alternatives or fewer patterns")
}

/// Tries `lark` within one of [`BUDGETS`]. Dropping this kills the child.
pub async fn verdict(lark: &str, budget: usize) -> io::Result<Verdict> {
    let mut child = tokio::process::Command::from(trial_command(budget)?).kill_on_drop(true).spawn()?;
    if let Some(mut input) = child.stdin.take() {
        // A child that stops reading says why as it ends.
        input.write_all(lark.as_bytes()).await.ok();
    }
    read_verdict(child.wait_with_output().await?)
}

/// Tries `lark` within the largest budget, for a caller with no async runtime, and says what is wrong with it. If
/// `meanwhile` unwinds, the child is killed.
pub fn find_fault(lark: &str, meanwhile: impl Fn()) -> io::Result<Option<String>> {
    let mut child = trial_command(BUDGETS.len() - 1)?.spawn()?;
    let input = child.stdin.take();
    let stdout = child.stdout.take();
    let stderr = child.stderr.take();
    let output = thread::scope(|scope| {
        let mut child = KillOnDrop(child);
        let talk = thread::Builder::new().spawn_scoped(scope, || {
            input.map(|mut input| input.write_all(lark.as_bytes()));
            (stdout.map(io::read_to_string), stderr.map(io::read_to_string))
        })?;
        while !talk.is_finished() {
            meanwhile();
            thread::sleep(POLL_INTERVAL);
        }
        let (stdout, stderr) = talk.join().unwrap_or_default();
        let [stdout, stderr] = [stdout, stderr].map(|text| text.and_then(Result::ok).unwrap_or_default().into_bytes());
        io::Result::Ok(Output { status: child.0.wait()?, stdout, stderr })
    })?;
    Ok(match read_verdict(output)? {
        Verdict::Compiles => None,
        Verdict::Faulty(fault) => Some(fault),
        Verdict::OverBudget => Some(too_costly()),
    })
}

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

fn trial_command(budget: usize) -> io::Result<Command> {
    let mut command = own_command()?;
    command.args([TRIAL_COMMAND, &budget.to_string()]);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    // Ctrl-C reaches a whole process group, and must let requests finish.
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    Ok(command)
}

fn read_verdict(output: Output) -> io::Result<Verdict> {
    match output.status.code() {
        Some(0) => Ok(serde_json::from_slice(&output.stdout)?),
        Some(_) => Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim_end())),
        // A failed allocation ends a process by a signal, and so does the kernel when memory runs out.
        None => Ok(Verdict::OverBudget),
    }
}

/// Says how to start halfbyte's command line, in a process whose own program is another, such as Python.
pub fn set_launcher(program: PathBuf, arguments: Vec<OsString>) {
    LAUNCHER.set((program, arguments)).ok();
}

fn own_command() -> io::Result<Command> {
    if let Some((program, arguments)) = LAUNCHER.get() {
        let mut command = Command::new(program);
        command.args(arguments);
        return Ok(command);
    }
    // This link outlasts an upgrade that replaces the file.
    Ok(Command::new(if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? }))
}

/// The child's side of a trial: it reads a grammar from stdin, and returns what to print. The process must then exit,
/// since the compiler may still be running.
pub fn run_trial(budget: usize) -> io::Result<String> {
    let budget = BUDGETS.get(budget).ok_or_else(|| io::Error::other("there is no such budget"))?;
    let lark = io::read_to_string(io::stdin())?;
    let (report, outcome) = channel();
    thread::Builder::new().stack_size(budget.bytes + STACK_MARGIN_BYTES).spawn(move || {
        let matcher = GrammarCompiler::over_bytes().and_then(|compiler| compiler.compile(&lark));
        report.send(matcher.map(std::mem::forget)).ok();
        // The stack stays resident, and so is measured, for as long as its thread lives.
        loop {
            thread::park();
        }
    })?;
    let mut system = System::new().map_err(io::Error::other)?;
    let verdict = loop {
        let outcome = outcome.recv_timeout(POLL_INTERVAL);
        let (bytes, cpu_time) = usage(&mut system)?;
        match outcome {
            _ if bytes > budget.bytes as u64 || cpu_time > budget.cpu_time => break Verdict::OverBudget,
            Ok(Ok(())) => break Verdict::Compiles,
            Ok(Err(fault)) => break Verdict::Faulty(fault),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Err(io::Error::other("the compiler has a bug")),
        }
    };
    Ok(serde_json::to_string(&verdict)?)
}

/// This process's resident bytes and CPU time.
fn usage(system: &mut System) -> io::Result<(u64, Duration)> {
    let pid = Pid::from_u32(std::process::id());
    let wanted = ProcessRefreshKind::nothing().without_tasks().with_memory().with_cpu();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, wanted);
    let process = system.process(pid).ok_or_else(|| io::Error::other("the system does not say what a process uses"))?;
    Ok((process.memory(), Duration::from_millis(process.accumulated_cpu_time())))
}
