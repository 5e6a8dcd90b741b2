package mysql

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"slices"
	"strconv"
	"strings"

	gomysql "github.com/go-sql-driver/mysql"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/internal/tlsparams"
	"github.com/dedup/dedup/internal/redact"
)

const tlsScheme = "mysql+tls"

// The values of ssl-mode, as MySQL's own client has them.
const (
	disabled       = "DISABLED"
	preferred      = "PREFERRED"
	required       = "REQUIRED"
	verifyCA       = "VERIFY_CA"
	verifyIdentity = "VERIFY_IDENTITY"
)

var sslModes = []string{disabled, preferred, required, verifyCA, verifyIdentity}

// driverModes translates the driver's parameter tls. Any other value of it names a
// configuration that the program has registered with the driver.
var driverModes = map[string]string{"false": disabled, "preferred": preferred, "skip-verify": required, "true": verifyIdentity}

// configureTLS follows the driver's reading of tls. A URL can ask for TLS by its scheme,
// with tls, with ssl-mode, with the tls_* parameters of all stores, and in the ways of JavaScript's clients.
func configureTLS(config *gomysql.Config, u *backend.URL) error {
	_, hasSSLMode := u.Params["ssl-mode"]
	hasDetails := slices.ContainsFunc(tlsparams.Names, func(name string) bool { _, given := u.Params[name]; return given })
	wish, err := javaScriptWish(u.Params)
	if err != nil {
		return err
	}
	insists := hasDetails || u.Scheme == tlsScheme || wish != noWish

	mode, isKnown := driverModes[config.TLSConfig]
	switch {
	case config.TLSConfig != "" && hasSSLMode:
		return badParam("give either tls or ssl-mode")
	case config.TLSConfig != "" && !isKnown:
		if insists {
			return badParam("tls names a registered configuration, which goes with no other way to ask for TLS, such as %s://", tlsScheme)
		}
		return nil
	case hasSSLMode:
		if mode = strings.ToUpper(u.Params["ssl-mode"]); !slices.Contains(sslModes, mode) {
			return badParam("ssl-mode is %s, and must be one of %v", redact.Quote(u.Params["ssl-mode"]), sslModes)
		}
	case !isKnown && wish == unverified:
		mode = required
	case !isKnown && insists:
		mode = verifyIdentity
	case !isKnown:
		mode = disabled
	}

	mayBePlain := mode == disabled || mode == preferred || config.AllowFallbackToPlaintext
	if insists && mayBePlain {
		return badParam("%s://, ssl, sslaccept and the tls_* parameters ask for TLS, and another parameter allows a connection without it", tlsScheme)
	}
	if mode == disabled {
		return nil
	}
	if wish == verified {
		mode = verifyIdentity
	}
	secure, err := tlsparams.Config(&backend.URL{Scheme: tlsScheme, Params: u.Params})
	if err != nil {
		return err
	}
	secure.InsecureSkipVerify = mode != verifyIdentity
	// Whoever names an authority expects it to be checked. MySQL's own client does the same.
	if mode == verifyCA || mode == required && secure.RootCAs != nil {
		secure.VerifyConnection = verifyChain(secure.RootCAs)
	}
	config.TLS, config.AllowFallbackToPlaintext = secure, mayBePlain
	return nil
}

// A tlsWish is what a URL for a JavaScript client says of TLS. Of two, the greater counts.
type tlsWish int

const (
	noWish     tlsWish = iota
	encrypted          // with a certificate that is checked, unless another parameter says otherwise
	unverified         // with any certificate, unless another parameter asks for more
	verified
)

// javaScriptWish reads the sslaccept of Prisma, and the ssl of mysql2.
func javaScriptWish(params map[string]string) (tlsWish, error) {
	wish := noWish
	if text, given := params["sslaccept"]; given {
		wish = map[string]tlsWish{"strict": verified, "accept_invalid_certs": unverified}[text]
		if wish == noWish {
			return noWish, badParam("sslaccept must be strict or accept_invalid_certs")
		}
	}
	text, given := params["ssl"]
	if !given {
		return wish, nil
	}
	bySSL, ok := parseSSL(text)
	if !ok {
		return noWish, badParam(`ssl must be true, false or {"rejectUnauthorized":true}; name certificates with tls_ca, tls_cert and tls_key`)
	}
	return max(wish, bySSL), nil
}

// parseSSL refuses the options that it would not honour.
func parseSSL(text string) (_ tlsWish, ok bool) {
	if isOn, err := strconv.ParseBool(text); err == nil {
		if isOn {
			return encrypted, true
		}
		return noWish, true
	}
	var options map[string]any
	if json.Unmarshal([]byte(text), &options) != nil {
		return noWish, false
	}
	wish := encrypted
	for name, value := range options {
		switch {
		case name == "rejectUnauthorized" && value == true:
			wish = verified
		case name == "rejectUnauthorized" && value == false:
			wish = unverified
		case name == "minVersion" && value == "TLSv1.2": // which is the store's own minimum
		default:
			return noWish, false
		}
	}
	return wish, true
}

// verifyChain accepts a certificate for any name, if it descends from roots. Those are the system's if nil.
func verifyChain(roots *x509.CertPool) func(tls.ConnectionState) error {
	return func(state tls.ConnectionState) error {
		intermediates := x509.NewCertPool()
		for _, cert := range state.PeerCertificates[1:] {
			intermediates.AddCert(cert)
		}
		_, err := state.PeerCertificates[0].Verify(x509.VerifyOptions{Roots: roots, Intermediates: intermediates})
		return err
	}
}
