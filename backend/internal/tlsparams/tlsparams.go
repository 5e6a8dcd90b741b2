// Package tlsparams reads the TLS parameters that all store URLs share.
package tlsparams

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"

	"github.com/dedup/dedup/backend"
)

// Names lists the parameters that [Config] reads.
var Names = []string{"tls_ca", "tls_cert", "tls_key", "tls_server_name"}

// Config builds a client configuration. Without tls_ca it trusts the system's roots.
func Config(params map[string]string) (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12, ServerName: params["tls_server_name"]}
	if path, ok := params["tls_ca"]; ok {
		pem, err := os.ReadFile(path)
		if err != nil {
			return nil, fmt.Errorf("%w: tls_ca: %w", backend.ErrInvalid, err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("%w: tls_ca: %s holds no PEM certificate", backend.ErrInvalid, path)
		}
	}
	if cert, key := params["tls_cert"], params["tls_key"]; cert != "" || key != "" {
		pair, err := tls.LoadX509KeyPair(cert, key)
		if err != nil {
			return nil, fmt.Errorf("%w: tls_cert and tls_key must name a certificate and its key: %w", backend.ErrInvalid, err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return config, nil
}
