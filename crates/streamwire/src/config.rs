//! The settings, and how they are spelled in the environment.

use std::env;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use rustix::thread::CpuSet;
use streamwire_proto::route::Policy;

use crate::error::{Error, Result};

const PREFIX: &str = "STREAMWIRE_";
/// Variables with the prefix that are not settings: the launcher's, and those of the test suites.
const OTHER_VARIABLES: [&str; 9] =
    ["HWLOC_LIBRARY", "PMIX_LIBRARY", "RENDEZVOUS", "RANK", "SIZE", "LOCAL_", "JOB_DIR", "SECRET", "TEST_"];

/// Declares a setting that is one of a few words.
macro_rules! choice {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $word:literal),+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        #[non_exhaustive]
        pub enum $name { $($(#[$variant_doc])* #[serde(rename = $word)] $variant),+ }

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                match text.to_ascii_lowercase().replace('_', "-").as_str() {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(format!("one of {}", [$($word),+].join(", "))),
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $word),+ })
            }
        }
    };
}

choice! {
    /// What runs the GPU's part of a transfer.
    Engine {
        /// Kernels, which leave the waiting to the stream where processes take turns on one GPU.
        Auto = "auto",
        /// Kernels that wait, copy and signal in one launch.
        Kernels = "kernels",
        /// Stream memory operations and copy engines, which leave every SM to the program.
        NoSm = "no-sm"
    }
}

choice! {
    /// Which programs are sure to finish.
    Progress {
        /// Messages go direct where they can.
        Fast = "fast",
        /// Every message is staged, and every program that is safe under MPI finishes.
        Strict = "strict"
    }
}

choice! {
    /// How ranks reach each other.
    Link {
        /// Shared memory and CUDA IPC where ranks can share them, and UCX elsewhere.
        Auto = "auto",
        /// UCX between all ranks.
        Ucx = "ucx"
    }
}

choice! {
    /// Whether long messages go by UCX's rendezvous protocol, in which the receiver fetches them.
    ZeroCopy {
        /// Where UCX has an RDMA device, and otherwise from 2 MiB on a rank with no GPU.
        Auto = "auto",
        /// Always.
        On = "on",
        /// Only from GPU memory, with `gpudirect`.
        Off = "off"
    }
}

/// Which GPU a rank uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The rank's index on its host, modulo the number of GPUs; none if there is no GPU.
    Auto,
    /// None: CUDA is not loaded.
    None,
    /// The one with this CUDA ordinal.
    Ordinal(usize),
}

/// Every setting. The variable of each is `STREAMWIRE_` and its name in capitals.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// Which GPU to use.
    pub device: Device,
    /// What runs the GPU's part of a transfer.
    pub engine: Engine,
    /// Which programs are sure to finish. All ranks must agree.
    pub progress: Progress,
    /// How ranks reach each other. All ranks must agree.
    pub link: Link,
    /// A name for this rank's host. Ranks whose names differ reach each other as if they were on different machines.
    pub host: Option<String>,
    /// UCX's `libucp`, or its folder. Without one, it is the system's, or else that of PyPI's `libucx`.
    pub ucx_library: Option<PathBuf>,
    /// The network devices that UCX may use, with commas between them.
    pub interface: Option<String>,
    /// Whether long messages go by UCX's rendezvous protocol.
    pub zero_copy: ZeroCopy,
    /// Whether UCX reads and writes GPU memory itself.
    pub gpudirect: bool,
    /// How long a rank that UCX reaches may be silent before it counts as lost.
    pub peer_timeout: Option<Duration>,
    /// How long the driver may hold up a copy that this rank makes for one that cannot map its region in device memory.
    pub copier_timeout: Option<Duration>,
    /// CPUs for the progress threads of a host's ranks, one for each rank in turn. With none they are not pinned.
    pub progress_cpus: Vec<usize>,
    /// Whether processes may copy straight from each other's ordinary host memory.
    pub single_copy: bool,
    /// A send of at most this many bytes never waits for its receiver. All ranks must agree.
    pub eager_limit: u64,
    /// A host message of at most this many bytes travels in its envelope, which holds up to 1 KiB.
    pub inline_limit: u64,
    /// A shorter message from ordinary host memory to another process is staged, even if it could go direct.
    pub direct_from_host: u64,
    /// The same for host memory from [`Comm::alloc`](crate::Comm::alloc), and for any host memory within a process.
    pub direct_from_alloc: u64,
    /// The same for device memory, at whichever end calls first.
    pub direct_from_device: u64,
    /// The length from which `zero_copy` applies.
    pub zero_copy_from: u64,
    /// The most bytes that messages past the eager limit may have staged together. One alone may have more.
    pub staging_limit: u64,
    /// The most bytes of the program's own device allocations that peers may hold mapped.
    pub mapping_limit: u64,
    /// The most messages that one peer may have from this rank without having received them.
    pub unreceived_limit: u64,
    /// Neighbouring partitions wait for each other until they make up this many bytes, wherever CPUs carry them.
    pub aggregation: u64,
    /// How long a call waits at a limit before it fails, where waiting longer might be a deadlock.
    pub patience: Duration,
    /// The timeout of calls that state none.
    pub timeout: Option<Duration>,
    /// How long `init` waits for the other ranks.
    pub init_timeout: Duration,
    /// Whether Python's channels may pickle and unpickle objects.
    pub pickle: bool,
    /// How long a wait may last before the job's [report](crate::status::Report) is printed on stderr.
    pub report_after: Option<Duration>,
    /// A folder in which each rank records its transfers, for a [timeline](crate::trace).
    pub trace: Option<PathBuf>,
    /// Whether each transfer is an NVTX range.
    pub nvtx: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            device: Device::Auto,
            engine: Engine::Auto,
            progress: Progress::Fast,
            link: Link::Auto,
            host: None,
            ucx_library: None,
            interface: None,
            zero_copy: ZeroCopy::Auto,
            gpudirect: false,
            peer_timeout: Some(Duration::from_secs(5)),
            copier_timeout: Some(Duration::from_secs(10)),
            progress_cpus: Vec::new(),
            single_copy: true,
            // What one block copies in one pass.
            eager_limit: 16 << 10,
            inline_limit: 1 << 10,
            direct_from_host: 256 << 10,
            direct_from_alloc: 64 << 10,
            direct_from_device: 0,
            zero_copy_from: 64 << 10,
            staging_limit: 1 << 30,
            mapping_limit: 16 << 30,
            unreceived_limit: 1 << 16,
            aggregation: 0,
            patience: Duration::from_secs(5),
            timeout: None,
            init_timeout: Duration::from_secs(300),
            pickle: true,
            report_after: Some(Duration::from_secs(60)),
            trace: None,
            nvtx: false,
        }
    }
}

struct Setting {
    name: &'static str,
    /// The error says what a value must look like.
    parse: fn(&mut Config, &str) -> Result<(), String>,
    show: fn(&Config) -> String,
}

macro_rules! setting {
    ($name:ident, $parse:expr, $show:expr) => {
        Setting {
            name: stringify!($name),
            parse: |config, text| $parse(text).map(|value| config.$name = value),
            show: |config| $show(&config.$name),
        }
    };
}

const SETTINGS: [Setting; 30] = [
    setting!(device, parse_device, show_device),
    setting!(engine, str::parse, ToString::to_string),
    setting!(progress, str::parse, ToString::to_string),
    setting!(link, str::parse, ToString::to_string),
    setting!(host, parse_name, show_name),
    setting!(ucx_library, parse_name, |path| show_path(path, "auto")),
    setting!(interface, parse_name, show_name),
    setting!(zero_copy, str::parse, ToString::to_string),
    setting!(gpudirect, parse_switch, show_switch),
    setting!(peer_timeout, parse_peer_timeout, show_timeout),
    setting!(copier_timeout, parse_peer_timeout, show_timeout),
    setting!(progress_cpus, parse_cpus, show_cpus),
    setting!(single_copy, parse_switch, show_switch),
    setting!(eager_limit, parse_size, show_size),
    setting!(inline_limit, parse_size, show_size),
    setting!(direct_from_host, parse_size, show_size),
    setting!(direct_from_alloc, parse_size, show_size),
    setting!(direct_from_device, parse_size, show_size),
    setting!(zero_copy_from, parse_size, show_size),
    setting!(staging_limit, parse_size, show_size),
    setting!(mapping_limit, parse_size, show_size),
    setting!(unreceived_limit, parse_count, ToString::to_string),
    setting!(aggregation, parse_size, show_size),
    setting!(patience, parse_time, show_time),
    setting!(timeout, parse_timeout, show_timeout),
    setting!(init_timeout, parse_time, show_time),
    setting!(pickle, parse_switch, show_switch),
    setting!(report_after, parse_peer_timeout, show_timeout),
    setting!(trace, parse_name, |path| show_path(path, "none")),
    setting!(nvtx, parse_switch, show_switch),
];

impl Config {
    /// The defaults, overridden by the environment. A variable that is empty counts as unset, and one that names
    /// no setting gets a warning.
    pub fn from_env() -> Result<Self> {
        let mut config = Self::default();
        for (variable, value) in env::vars_os() {
            let (variable, value) = (variable.to_string_lossy(), value.to_string_lossy());
            let Some(name) = variable.strip_prefix(PREFIX).filter(|_| !value.trim().is_empty()) else {
                continue;
            };
            match SETTINGS.iter().find(|setting| setting.name.eq_ignore_ascii_case(name)) {
                Some(setting) => config.apply(setting, &variable, &value)?,
                None if OTHER_VARIABLES.iter().any(|other| name.starts_with(other)) => {}
                None => eprintln!("streamwire: ignoring {variable}; {}", list_settings()),
            }
        }
        Ok(config)
    }

    /// Changes one setting, with the value spelled as in its variable.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let setting = SETTINGS.iter().find(|setting| setting.name == name);
        let unknown = || Error::invalid(format_args!("{name:?} is not a setting; {}", list_settings()));
        self.apply(setting.ok_or_else(unknown)?, name, value)
    }

    /// Each setting's name and value, spelled as [`Self::set`] takes them.
    pub fn settings(&self) -> impl Iterator<Item = (&'static str, String)> {
        SETTINGS.iter().map(|setting| (setting.name, (setting.show)(self)))
    }

    fn apply(&mut self, setting: &Setting, name: &str, value: &str) -> Result<()> {
        (setting.parse)(self, value.trim())
            .map_err(|expected| Error::invalid(format_args!("{name} must be {expected}, not {value:?}")))
    }

    pub(crate) fn policy(&self) -> Policy {
        Policy {
            eager_limit: self.eager_limit,
            strict: self.progress == Progress::Strict,
            inline_limit: self.inline_limit,
            direct_from: [self.direct_from_host, self.direct_from_alloc, self.direct_from_device],
        }
    }

    /// Whether each transfer is followed, for a trace or for NVTX.
    pub(crate) fn is_traced(&self) -> bool {
        self.trace.is_some() || self.nvtx
    }

    /// Checks what the fields' types do not.
    pub(crate) fn validate(&self) -> Result<()> {
        let mut copy = self.clone();
        self.settings().try_for_each(|(name, value)| copy.set(name, &value))?;
        if self.gpudirect && self.engine == Engine::NoSm {
            return Err(Error::invalid("gpudirect needs kernels, and engine is no-sm"));
        }
        Ok(())
    }
}

fn list_settings() -> String {
    format!("the settings are {}", SETTINGS.map(|setting| setting.name).join(", "))
}

fn parse_device(text: &str) -> Result<Device, String> {
    match text.to_ascii_lowercase().as_str() {
        "auto" => Ok(Device::Auto),
        "none" => Ok(Device::None),
        other => other.parse().map(Device::Ordinal).map_err(|_| "auto, none or a GPU's ordinal".into()),
    }
}

fn show_device(device: &Device) -> String {
    match device {
        Device::Auto => "auto".into(),
        Device::None => "none".into(),
        Device::Ordinal(ordinal) => ordinal.to_string(),
    }
}

fn show_switch(&on: &bool) -> String {
    if on { "on" } else { "off" }.into()
}

fn parse_switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "on" | "true" | "yes" | "1" => Ok(true),
        "off" | "false" | "no" | "0" => Ok(false),
        _ => Err("on or off".into()),
    }
}

fn parse_name<T: From<String>>(text: &str) -> Result<Option<T>, String> {
    let is_unset = ["auto", "none"].iter().any(|word| text.eq_ignore_ascii_case(word));
    Ok((!is_unset).then(|| text.to_owned().into()))
}

fn show_name(name: &Option<impl ToString>) -> String {
    name.as_ref().map_or("auto".into(), ToString::to_string)
}

fn show_path(path: &Option<PathBuf>, unset: &str) -> String {
    path.as_ref().map_or(unset.into(), |path| path.display().to_string())
}

fn parse_cpus(text: &str) -> Result<Vec<usize>, String> {
    if text.eq_ignore_ascii_case("none") {
        return Ok(Vec::new());
    }
    let cpu = |text: &str| text.trim().parse().ok().filter(|&cpu| cpu < CpuSet::MAX_CPU);
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(cpu(first)?..=cpu(last)?).filter(|range| !range.is_empty())
    };
    let ranges = text.split(',').map(range).collect::<Option<Vec<_>>>();
    Ok(ranges.ok_or("none or CPUs such as 3 or 0-3,8")?.into_iter().flatten().collect())
}

fn show_cpus(cpus: &[usize]) -> String {
    if cpus.is_empty() {
        "none".into()
    } else {
        cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
    }
}

fn parse_count(text: &str) -> Result<u64, String> {
    text.parse().ok().filter(|&count| count > 0).ok_or_else(|| "a whole number above zero".into())
}

/// Splits `"1.5 GiB"` into its number and its unit in lower case.
fn quantity(text: &str) -> Option<(f64, String)> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    Some((number.trim().parse().ok().filter(|&number| number >= 0.0)?, unit.to_ascii_lowercase()))
}

const SIZE_PREFIXES: [&str; 5] = ["", "K", "M", "G", "T"];

/// Reads a number of bytes such as `4096`, `64K` or `1.5 GiB`. Every unit is a power of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let bytes = quantity(text).and_then(|(number, unit)| {
        let prefix = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(&unit);
        let power = SIZE_PREFIXES.iter().position(|known| known.eq_ignore_ascii_case(prefix))?;
        Some(number * 1024f64.powi(power as i32)).filter(|&bytes| bytes <= (1u64 << 53) as f64)
    });
    bytes.map(|bytes| bytes as u64).ok_or_else(|| "a size such as 4096, 64K or 2GiB".into())
}

/// Writes a number of bytes in the largest unit that divides it.
pub fn show_size(&bytes: &u64) -> String {
    match (bytes.trailing_zeros() as usize / 10).min(SIZE_PREFIXES.len() - 1) {
        power if power > 0 && bytes > 0 => format!("{} {}iB", bytes >> (10 * power), SIZE_PREFIXES[power]),
        _ => format!("{bytes} B"),
    }
}

fn parse_time(text: &str) -> Result<Duration, String> {
    let time = quantity(text).and_then(|(number, unit)| {
        let (_, scale) =
            [("", 1.0), ("s", 1.0), ("ms", 1e-3), ("min", 60.0)].iter().find(|(name, _)| *name == unit)?;
        Duration::try_from_secs_f64(number * scale).ok()
    });
    time.ok_or_else(|| "a time such as 30, 2.5s, 100ms or 10min".into())
}

fn parse_timeout(text: &str) -> Result<Option<Duration>, String> {
    if text.eq_ignore_ascii_case("none") {
        return Ok(None);
    }
    parse_time(text).map(Some).map_err(|expected| format!("none or {expected}"))
}

fn parse_peer_timeout(text: &str) -> Result<Option<Duration>, String> {
    let is_enough = |time: &Option<Duration>| time.is_none_or(|time| time >= Duration::from_millis(100));
    Some(parse_timeout(text)?).filter(is_enough).ok_or_else(|| "none or at least 100ms".into())
}

fn show_timeout(time: &Option<Duration>) -> String {
    time.as_ref().map_or("none".into(), show_time)
}

fn show_time(time: &Duration) -> String {
    format!("{} s", time.as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn every_setting_reads_back_what_it_shows() {
        let mut changed = Config::default();
        let values: [_; SETTINGS.len()] = [
            "3",
            "No_SM",
            "strict",
            "ucx",
            "elm",
            "/opt/ucx/lib",
            "ib0,eth1",
            "on",
            "on",
            "2",
            "3",
            "0-2, 7",
            "off",
            "0",
            "100",
            "1M",
            "2M",
            "3M",
            "4M",
            "1.5 GiB",
            "64k",
            "7",
            "4K",
            "250ms",
            "2min",
            "1.5",
            "off",
            "none",
            "my traces",
            "on",
        ];
        for (setting, value) in SETTINGS.iter().zip(values) {
            changed.set(setting.name, value).unwrap();
        }
        assert_eq!(
            (changed.engine, changed.staging_limit, changed.mapping_limit),
            (Engine::NoSm, 3 << 29, 1 << 16)
        );
        assert_eq!((changed.patience.as_millis(), changed.timeout), (250, Some(Duration::from_secs(120))));

        for config in [changed, Config::default()] {
            let mut copy = Config { timeout: Some(Duration::ZERO), ..Config::default() };
            config.settings().for_each(|(name, value)| copy.set(name, &value).unwrap());
            assert_eq!(copy, config);
        }
    }

    #[test]
    fn a_bad_value_names_the_setting_and_changes_nothing() {
        let bad = [
            ("engine", "fast"),
            ("eager_limit", "-1"),
            ("eager_limit", "12 parsecs"),
            ("staging_limit", "99999999999T"),
            ("unreceived_limit", "0"),
            ("timeout", "nan"),
            ("device", "-1"),
            ("peer_timeout", "0"),
            ("progress_cpus", "3-1"),
            ("progress_cpus", "1,,2"),
            ("egine", "auto"),
        ];
        for (name, value) in bad {
            let mut config = Config::default();
            let error = config.set(name, value).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Invalid);
            assert!(error.to_string().contains(name), "{error}");
            assert_eq!(config, Config::default());
        }
    }
}
