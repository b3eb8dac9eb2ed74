//! The flags that size a plan: the back end, and one for each row of the planner's table.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, ValueEnum};
use plimsoll_plan::{AUTO, Device, Setting, SettingInfo, SettingName, Sizing, Task};

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Sizing (what is not given is fitted; what is given is kept or refused)")]
pub struct SizingFlags {
    /// The back end
    #[arg(long, value_enum, default_value = "auto", ignore_case = true)]
    device: DeviceFlag,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Clone, Copy, ValueEnum)]
enum DeviceFlag {
    Auto,
    Cpu,
    Cuda,
}

impl From<SizingFlags> for Sizing {
    fn from(flags: SizingFlags) -> Self {
        let device = match flags.device {
            DeviceFlag::Auto => Device::Auto,
            DeviceFlag::Cpu => Device::Cpu,
            DeviceFlag::Cuda => Device::Cuda,
        };
        Self { device, ..flags.settings.0 }
    }
}

#[derive(Clone, Copy, Default)]
struct Settings(Sizing);

fn flag(name: SettingName) -> Arg {
    let SettingInfo { flag, help, placeholder, choices, .. } = name.info();
    let arg = Arg::new(flag).long(flag).help(help).value_name(placeholder);
    match choices {
        [] => arg.value_parser(move |text: &str| name.parse(text)),
        _ => arg
            .value_parser(PossibleValuesParser::new(choices).try_map(move |text| name.parse(&text)))
            .ignore_case(true)
            .default_value(choices.contains(&AUTO).then_some(AUTO)),
    }
}

/// For the one command that takes only this setting.
pub fn task() -> impl TypedValueParser<Value = Task> {
    PossibleValuesParser::new(SettingName::Task.info().choices).try_map(|name| serde_json::from_value(name.into()))
}

impl Args for Settings {
    fn augment_args(command: Command) -> Command {
        command.args(SettingName::ALL.iter().copied().map(flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Settings {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut settings = Self::default();
        settings.update_from_arg_matches(matches)?;
        Ok(settings)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        let given = SettingName::ALL.iter().filter_map(|name| *matches.get_one::<Option<Setting>>(name.info().flag)?);
        given.for_each(|setting| self.0.set(setting));
        Ok(())
    }
}
