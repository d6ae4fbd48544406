//! The options that put the store on etcd and limit its audit trail, for `serve` and `restore`.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use server::{EtcdLogin, EtcdOptions, Retention};

use super::outcome::{Failure, Status};

#[derive(Args)]
#[command(next_help_heading = "Replicas on etcd")]
pub(super) struct Etcd {
    /// Keep the store on the etcd cluster with these members
    #[arg(long, value_name = "URL,…", value_delimiter = ',')]
    etcd: Vec<String>,
    /// What every key begins with. The replicas of one control plane share it
    #[arg(long, value_name = "PREFIX", requires = "etcd")]
    #[arg(default_value = EtcdOptions::DEFAULT_PREFIX)]
    etcd_prefix: String,
    /// Trust members whose certificates are from this authority
    #[arg(long, value_name = "FILE", requires = "etcd")]
    etcd_ca: Option<PathBuf>,
    /// Show etcd this PEM client certificate
    #[arg(long, value_name = "FILE", requires_all = ["etcd", "etcd_key"])]
    etcd_cert: Option<PathBuf>,
    /// That certificate's PEM private key
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,
    /// Log in to etcd as this user
    #[arg(long, value_name = "NAME", requires_all = ["etcd", "etcd_password_file"])]
    etcd_user: Option<String>,
    /// The file with that user's password
    #[arg(long, value_name = "FILE", requires = "etcd_user")]
    etcd_password_file: Option<PathBuf>,
    /// Leave the compaction of etcd's history to etcd or its operator
    #[arg(long, requires = "etcd")]
    etcd_no_compaction: bool,
    /// Delete the oldest of the audit trail once it takes more than this [default: no limit, or 512 on etcd]
    #[arg(long, value_name = "MIB", help_heading = "Retention")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=1 << 20))]
    audit_max_mib: Option<u64>,
    /// Also delete what is older than this, such as 90d
    #[arg(long, value_name = "DURATION", help_heading = "Retention")]
    #[arg(value_parser = humantime::parse_duration)]
    audit_max_age: Option<Duration>,
}

impl Etcd {
    /// What applies on SQLite.
    pub(super) fn retention(&self) -> Retention {
        Retention {
            max_bytes: self.audit_max_mib.map(|mib| mib << 20),
            max_age: self.audit_max_age,
        }
    }

    /// `None` without `--etcd`.
    pub(super) fn options(self, allow_plaintext: bool) -> Result<Option<EtcdOptions>, Failure> {
        if self.etcd.is_empty() {
            return Ok(None);
        }
        let urls = self.etcd.iter().map(|url| url.trim()).filter(|url| !url.is_empty());
        let mut options = EtcdOptions::new(urls);
        options.prefix = self.etcd_prefix;
        options.ca = self.etcd_ca;
        options.identity = self.etcd_cert.zip(self.etcd_key);
        options.compacts = !self.etcd_no_compaction;
        options.audit_max_bytes =
            self.audit_max_mib.unwrap_or(EtcdOptions::DEFAULT_AUDIT_MIB) << 20;
        options.audit_max_age = self.audit_max_age;
        options.insecure_allow_plaintext = allow_plaintext;
        if let Some((user, file)) = self.etcd_user.zip(self.etcd_password_file) {
            let password = fs::read_to_string(&file).map_err(|error| {
                Failure::new(Status::Usage, format!("cannot read {}: {error}", file.display()))
            })?;
            let password = password.trim_end_matches(['\r', '\n']).to_owned();
            options.login = Some(EtcdLogin { user, password });
        }
        Ok(Some(options))
    }
}
