package backend

import (
	"regexp"
	"strings"
)

// foreignForms are the ways in which other clients name a server. People paste
// these, and the syntax error that each runs into would not tell them what to write.
var foreignForms = []struct {
	pattern *regexp.Regexp
	advice  string
}{
	{
		regexp.MustCompile(`(^|^mysql://|@)(tcp[46]?|unix)\(|^[^/]*@/`),
		"this looks like a DSN of go-sql-driver; write mysql://user:password@host:3306/database, and percent-encode the password",
	},
	{
		regexp.MustCompile(`^(host|hostaddr|port|user|password|dbname|sslmode) ?=`),
		"this looks like libpq's keywords; write postgres://user:password@host:5432/database?name=value",
	},
	{
		regexp.MustCompile(`(?i)^(jdbc|r2dbc):(\w+:)*postgres`),
		"this is a URL for Java; write postgres://user:password@host:5432/database?name=value, with sslmode=verify-full for TLS",
	},
	{
		regexp.MustCompile(`(?i)^(jdbc|r2dbc):(\w+:)*(mysql|mariadb)`),
		"this is a URL for Java; write mysql://user:password@host:3306/database, with ?tls=true for TLS",
	},
	{
		regexp.MustCompile(`^[\w+]+://[^/?]*, ?[\w+]+://`),
		"write the scheme only once, as in etcd://host1:2379,host2:2379",
	},
	{
		regexp.MustCompile(`^[\w.,:-]+:2181\b[^@]*$`),
		"it must start with a scheme; for ZooKeeper, write zk://host1:2181,host2:2181/root",
	},
	{
		regexp.MustCompile(`(?i)^(jdbc:sqlite:|(sqlite3?|file):/?[^/]|(sqlite3|sqlite\+\w+|file)://|[^:]*\.(db|sqlite3?)$)`),
		"for SQLite, " + fileAdvice,
	},
}

// adviseOn replaces the error for a URL that did not parse, if the text is in a form that we know.
func adviseOn(raw string, err error) error {
	for _, form := range foreignForms {
		if form.pattern.MatchString(raw) {
			return badURL("%s", form.advice)
		}
	}
	return err
}

// schemeMeantBy says what to write for another framework's scheme, such as one of SQLAlchemy's, which names a driver
// after a plus sign. Where the scheme asks for TLS, so does the advice.
func schemeMeantBy(scheme string) (advice string) {
	family, suffix, _ := strings.Cut(scheme, "+")
	asksForTLS := strings.Contains(suffix, "tls") || strings.Contains(suffix, "ssl")
	switch {
	case asksForTLS && bundled[family] == "postgres":
		return "write postgres:// with ?sslmode=verify-full"
	case asksForTLS && family == "mysql" && suffix != "tls":
		return "write mysql+tls://"
	case scheme == "http" || scheme == "https":
		return "for etcd, write etcd:// or etcd+tls://"
	case scheme == "postgis" || bundled[family] == "postgres" && suffix != "":
		return "write postgres://"
	case scheme == "mysql2" || family == "mysql" && suffix != "" && suffix != "tls":
		return "write mysql://"
	case scheme == "sentinel" || scheme == "redis-sentinel":
		return "write redis+sentinel://host:26379/master"
	case family == fileScheme && suffix != "" || scheme == "sqlite3" || scheme == "file":
		return "for SQLite, " + fileAdvice
	}
	return ""
}
