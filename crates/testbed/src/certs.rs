//! A throwaway certificate authority with one server and one client.

use std::fs;
use std::path::PathBuf;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use tempfile::TempDir;

use crate::{paths, unique};

/// PEM files, removed on drop. The server's certificate is valid for `localhost` alone, so `127.0.0.1` is a
/// wrong host name, and another `Certs` is a wrong authority.
#[derive(Debug)]
pub struct Certs {
    dir: TempDir,
}

impl Certs {
    pub fn new() -> Certs {
        let certs = Certs { dir: paths::scratch("certs") };
        certs.issue().expect("issue test certificates");
        certs
    }

    pub fn ca(&self) -> PathBuf {
        self.dir.path().join("ca.pem")
    }

    pub fn server_cert(&self) -> PathBuf {
        self.dir.path().join("server.pem")
    }

    pub fn server_key(&self) -> PathBuf {
        self.dir.path().join("server.key")
    }

    pub fn client_cert(&self) -> PathBuf {
        self.dir.path().join("client.pem")
    }

    pub fn client_key(&self) -> PathBuf {
        self.dir.path().join("client.key")
    }

    fn issue(&self) -> anyhow::Result<()> {
        let mut authority = CertificateParams::default();
        authority.distinguished_name.push(DnType::CommonName, unique("authority"));
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let key = KeyPair::generate()?;
        fs::write(self.ca(), authority.self_signed(&key)?.pem())?;
        let issuer = Issuer::new(authority, key);

        for (name, purpose, cert_file, key_file) in [
            ("localhost", ExtendedKeyUsagePurpose::ServerAuth, self.server_cert(), self.server_key()),
            ("client", ExtendedKeyUsagePurpose::ClientAuth, self.client_cert(), self.client_key()),
        ] {
            let mut leaf = CertificateParams::new([name.to_owned()])?;
            leaf.distinguished_name.push(DnType::CommonName, name);
            leaf.extended_key_usages = vec![purpose];
            let key = KeyPair::generate()?;
            fs::write(cert_file, leaf.signed_by(&key, &issuer)?.pem())?;
            fs::write(key_file, key.serialize_pem())?;
        }
        Ok(())
    }
}

impl Default for Certs {
    fn default() -> Certs {
        Certs::new()
    }
}
