package mysql

import (
	"testing"

	gomysql "github.com/go-sql-driver/mysql"

	"github.com/dedup/dedup/backend"
)

// A protection is what a connection is sure to have. Each includes those before it.
type protection int

const (
	none protection = iota
	encryption
	checkedAuthority
	checkedName
)

func protectionOf(config *gomysql.Config) protection {
	switch {
	case config.TLS == nil, config.AllowFallbackToPlaintext:
		return none
	case !config.TLS.InsecureSkipVerify:
		return checkedName
	case config.TLS.VerifyConnection != nil:
		return checkedAuthority
	}
	return encryption
}

func TestNoParameterWeakensWhatAnotherAsksFor(t *testing.T) {
	asks := map[string]protection{
		"": none, "tls=false": none, "tls=preferred": none, "ssl-mode=DISABLED": none, "ssl-mode=PREFERRED": none, "ssl=false": none,
		"tls=skip-verify": encryption, "ssl-mode=REQUIRED": encryption, "sslaccept=accept_invalid_certs": encryption,
		`ssl={"rejectUnauthorized":false}`: encryption, "ssl=true": encryption, "ssl={}": encryption, "tls_server_name=db": encryption,
		"ssl-mode=VERIFY_CA": checkedAuthority,
		"tls=true":           checkedName, "ssl-mode=VERIFY_IDENTITY": checkedName, "sslaccept=strict": checkedName, `ssl={"rejectUnauthorized":true}`: checkedName,
	}
	accepted := 0
	for scheme, byScheme := range map[string]protection{"mysql": none, "mariadb": none, "mysql+tls": encryption, "mariadb+tls": encryption} {
		for first, byFirst := range asks {
			for second, bySecond := range asks {
				raw := scheme + "://db/shop?" + first + "&" + second
				u, err := backend.ParseURL(raw)
				if err != nil {
					continue
				}
				config, err := configOf(u)
				if err != nil {
					continue
				}
				accepted++
				if got, want := protectionOf(config), max(byScheme, byFirst, bySecond); got < want {
					t.Errorf("%s has protection %d, and asks for %d", raw, got, want)
				}
			}
		}
	}
	if accepted < 4*len(asks) {
		t.Errorf("only %d URLs were accepted", accepted)
	}
}
