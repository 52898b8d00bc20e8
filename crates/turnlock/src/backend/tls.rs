//! The certificates and key that a TLS connection needs, read and checked once for every driver.

use std::fs;
use std::path::Path;

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

use super::Fault;
use crate::config::Config;

/// PEM text that is known to make a TLS client.
pub(super) struct Pem {
    /// The given authorities, or else the system's.
    pub(super) roots: Vec<u8>,
    /// The client's certificate chain, and its key.
    pub(super) identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl Pem {
    /// `None` if the URL does not ask for TLS.
    pub(super) fn load(config: &Config) -> Result<Option<Self>, Fault> {
        if !config.tls {
            return Ok(None);
        }
        let roots = match &config.ca {
            Some(path) => read("ca", path)?,
            None => system_roots()?,
        };
        let identity = match (&config.cert, &config.key) {
            (Some(cert), Some(key)) => Some((read("cert", cert)?, read("key", key)?)),
            _ => None,
        };
        let pem = Self { roots, identity };
        pem.client_config()?;
        Ok(Some(pem))
    }

    /// Does what the drivers will do with these files, but with errors that name the file.
    pub(super) fn client_config(&self) -> Result<ClientConfig, Fault> {
        // Two of the drivers can use only rustls's process-wide provider. Where the program has set none
        // they set this one, or panic if it was also built with another.
        if CryptoProvider::get_default().is_none() {
            let _ = aws_lc_rs::default_provider().install_default();
        }
        #[allow(deprecated, reason = "it is the call that the drivers make")]
        let builder = ClientConfig::builder();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates("ca", &self.roots)?);
        if roots.is_empty() {
            return Err(unfit("ca", "a valid certificate"));
        }
        let builder = builder.with_root_certificates(roots);
        let Some((cert, key)) = &self.identity else {
            return Ok(builder.with_no_client_auth());
        };
        // The parser's own error may quote the key.
        let key =
            PrivateKeyDer::from_pem_slice(key).map_err(|_| unfit("key", "an unencrypted private key"))?;
        builder.with_client_auth_cert(certificates("cert", cert)?, key).map_err(|error| {
            Fault::Invalid(format!(
                "the cert and key files do not work together ({error}); give a matching pair"
            ))
        })
    }
}

fn read(option: &str, path: &Path) -> Result<Vec<u8>, Fault> {
    fs::read(path).map_err(|error| Fault::Invalid(format!("cannot read the {option} file {path:?}: {error}")))
}

fn certificates(option: &str, text: &[u8]) -> Result<Vec<CertificateDer<'static>>, Fault> {
    let found: Option<Vec<_>> = CertificateDer::pem_slice_iter(text).map(Result::ok).collect();
    found.filter(|found| !found.is_empty()).ok_or_else(|| unfit(option, "a certificate"))
}

fn unfit(option: &str, wanted: &str) -> Fault {
    Fault::Invalid(format!("the {option} file does not hold {wanted} in PEM form; give a file that does"))
}

fn system_roots() -> Result<Vec<u8>, Fault> {
    // Some drivers refuse the whole bundle for one certificate that rustls cannot use.
    let usable = |root: &CertificateDer<'_>| RootCertStore::empty().add(root.clone()).is_ok();
    let found = rustls_native_certs::load_native_certs().certs.into_iter().filter(usable);
    let roots: Vec<_> = found.map(|root| pem::Pem::new("CERTIFICATE", root.as_ref())).collect();
    if roots.is_empty() {
        return Err(Fault::Invalid(
            "this system has no trusted root certificates; install them, or name a file with the option `ca`"
                .into(),
        ));
    }
    Ok(pem::encode_many(&roots).into_bytes())
}
