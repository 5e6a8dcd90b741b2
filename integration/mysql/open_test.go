package mysql_test

import (
	"errors"
	"strings"
	"testing"

	gomysql "github.com/go-sql-driver/mysql"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

func pastedURLsWork(s *site) {
	for _, params := range []string{
		"charset=utf8mb4,utf8&parseTime=True&loc=Europe%2FBerlin&collation=utf8mb4_0900_ai_ci",
		"readTimeout=1m&writeTimeout=1m&interpolateParams=true&clientFoundRows=true&rejectReadOnly=true&maxAllowedPacket=0",
		"multiStatements=false&compress=true&connectionAttributes=team:shop,app:web&allowNativePasswords=true&pool_max_conns=1",
		"autocommit=0&time_zone=%27%2B09%3A00%27&sql_mode=TRADITIONAL&transaction_isolation=%27SERIALIZABLE%27",
		"reconnect=true&connection_limit=2&pool_timeout=10&socket_timeout=5", "ssl=false",
		"tls=false", "tls=preferred", "ssl-mode=PREFERRED", "ssl-mode=disabled", "tls=true&allowFallbackToPlaintext=true",
	} {
		g, err := dedup.Open(s.Context(), s.url()+"&timeout=1m&"+params)
		if err == nil {
			err = errors.Join(errOf(g.Issue(s.Context(), "ann")), g.Close())
		}
		if err != nil {
			s.Errorf("%s: %v", params, err)
		}
	}
}

func openNamesWhatIsWrong(s *site) {
	dead := testserver.DeadAddr(s.T)
	s.via(dead + "," + s.addr).open() // one server is enough
	url := "mysql://app:SECRET@" + dead + "/shop?"
	storetest.OpenFails(s.T, dedup.ErrInvalid, map[string]string{
		"mysql://":                   "needs a host",
		"mysql://app:SECRET@" + dead: "needs a database",
		"mysql://app:SECRET@tcp(" + dead + ")/shop": "mysql://user",
		url + "parsetime=true":                      `unknown parameter "parsetime"`,
		url + "sql_log_bin=0":                       `unknown parameter "sql_log_bin"`,
		url + "readTimeout=5":                       `does not take "5" for readTimeout`,
		url + "compress=true;password=SECRET":       "for compress",
		url + "maxAllowedPacket=65536":              "maxAllowedPacket is unsafe",
		url + "pool_max_conns=0":                    "pool_max_conns",
		url + "connect_timeout=3s":                  "connect_timeout",
		url + "tls=unregistered":                    `"unregistered" for tls`,
		url + "ssl-mode=require":                    "must be one of",
		url + "ssl-mode=REQUIRED&tls=false":         "either tls or ssl-mode",
		url + "tls_ca=/nowhere":                     "tls_ca: reading the file",
		url + "connection_limit=0":                  "connection_limit",
		url + "connection_limit=1&pool_max_conns=2": "two names",
		url + "sslaccept=yes":                       "sslaccept must be",
		url + "ssl=Amazon%20RDS":                    "ssl must be",
		url + `ssl={"ca":"SECRET"}`:                 "ssl must be",
		url + `ssl={"minVersion":"TLSv1.3"}`:        "ssl must be",
		url + "ssl=true&ssl-mode=PREFERRED":         "allows a connection without it",
		url + "sslaccept=strict&tls=false":          "allows a connection without it",
		url + "tls=preferred&tls_server_name=db":    "allows a connection without it",

		"mysql+tls://" + dead + "/shop?ssl-mode=DISABLED":             "allows a connection without it",
		"mysql+tls://" + dead + "/shop?allowFallbackToPlaintext=true": "allows a connection without it",
	})
	storetest.OpenFails(s.T, dedup.ErrUnavailable, map[string]string{
		url: "connection refused",
		"mysql://dedup:SECRET@" + s.addr + "/shop":     "Access denied",
		"mysql://dedup:secret@" + s.addr + "/none":     "Unknown database 'none'",
		"mysql+tls://dedup:SECRET@" + s.addr + "/shop": "does not support TLS",
		s.url() + "&ssl-mode=REQUIRED":                 "does not support TLS",
		s.url() + `&ssl={"rejectUnauthorized":false}`:  "does not support TLS",
		s.url() + "&sslaccept=accept_invalid_certs":    "does not support TLS",
		s.url() + "&tls=skip-verify":                   "does not support TLS",
	})
}

func TestTLS(t *testing.T) {
	t.Parallel()
	certs, stranger := testserver.NewCerts(t), testserver.NewCerts(t)
	s := newSite(t, testserver.StartMySQL(t, testserver.Options{Certs: certs}).Addr)
	s.exec(`CREATE USER secure IDENTIFIED BY 'SECRET' REQUIRE SSL; CREATE USER known IDENTIFIED BY 'SECRET' REQUIRE X509; GRANT ALL ON *.* TO secure, known`)
	must(t, gomysql.RegisterTLSConfig("registered", certs.ClientConfig()))
	defer gomysql.DeregisterTLSConfig("registered")
	as := func(user string) string { return strings.Replace(s.url(), "dedup:secret", user+":SECRET", 1) + "&" }
	url, trust := as("secure"), certs.TrustParam()
	withScheme := strings.Replace(url, "mysql:", "mysql+tls:", 1)

	for _, url := range []string{
		withScheme + trust, url + trust, url + "tls=true&" + trust, url + "ssl-mode=VERIFY_IDENTITY&" + trust,
		url + "ssl-mode=VERIFY_CA&tls_server_name=other&" + trust,
		url + "ssl-mode=REQUIRED", url + "ssl-mode=PREFERRED", url + "tls=skip-verify", url + "tls=preferred",
		url + "sslaccept=strict&" + trust, url + "ssl=true&" + trust, url + `ssl={"minVersion":"TLSv1.2","rejectUnauthorized":true}&` + trust,
		url + "sslaccept=accept_invalid_certs", url + `ssl={"rejectUnauthorized":false}`, url + "ssl=true&ssl-mode=REQUIRED",
		strings.Replace(withScheme, "mysql", "mariadb", 1) + trust,
		as("known") + trust + "&" + certs.IdentityParams(), as("known") + "tls=registered",
	} {
		storetest.OpenStore(t, url)
	}
	storetest.OpenFails(t, dedup.ErrUnavailable, map[string]string{
		url:                      "Access denied",
		as("known") + trust:      "Access denied",
		withScheme:               "unknown authority",
		url + "tls=true":         "unknown authority",
		url + "ssl=true":         "unknown authority",
		url + "ssl={}":           "unknown authority",
		url + "sslaccept=strict": "unknown authority",
		url + "sslaccept=strict&ssl-mode=REQUIRED":                      "unknown authority",
		url + `ssl={"rejectUnauthorized":true}&tls=skip-verify`:         "unknown authority",
		url + `ssl={"rejectUnauthorized":false}&tls=true`:               "unknown authority",
		withScheme + "sslaccept=strict&tls_server_name=other&" + trust:  "wanted to match other",
		url + "ssl-mode=VERIFY_CA&" + stranger.TrustParam():             "unknown authority",
		url + "ssl-mode=REQUIRED&" + stranger.TrustParam():              "unknown authority",
		url + "ssl-mode=VERIFY_IDENTITY&tls_server_name=other&" + trust: "wanted to match other",
	})
	storetest.OpenFails(t, dedup.ErrInvalid, map[string]string{url + "tls=registered&" + trust: "registered configuration"})
}
