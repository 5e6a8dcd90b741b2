package mysql

import (
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"strconv"

	gomysql "github.com/go-sql-driver/mysql"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/internal/tlsparams"
	"github.com/dedup/dedup/internal/redact"
)

var (
	// driverParams go to the driver as they are.
	driverParams = []string{
		"allowCleartextPasswords", "allowFallbackToPlaintext", "allowNativePasswords", "allowOldPasswords", "checkConnLiveness",
		"compress", "connectionAttributes", "maxAllowedPacket", "multiStatements", "readTimeout", "serverPubKey", "tls", "writeTimeout",
	}

	// idleParams are for an application's own queries. They are accepted so that it can share its
	// URL, and are not passed on, since the store must do the same whatever they say.
	idleParams = []string{
		"allowAllFiles", "charset", "clientFoundRows", "collation", "columnsWithAlias", "interpolateParams", "loc", "parseTime",
		"rejectReadOnly", "timeTruncate", "tinyInt1IsBool",
		"autocommit", "innodb_lock_wait_timeout", "max_execution_time", "max_statement_time", "sql_mode", "time_zone",
		"transaction_isolation", "tx_isolation", "wait_timeout",
		"pool_timeout", "reconnect", "socket_timeout", // Prisma's and Rails's; the Guard's timeout and retries do their work
	}

	params = slices.Concat([]string{"connect_timeout", "connection_limit", "pool_max_conns", "ssl", "ssl-mode", "sslaccept"}, tlsparams.Names, driverParams, idleParams)
)

// configOf returns the driver's configuration, but for the address.
func configOf(u *backend.URL) (*gomysql.Config, error) {
	if u.Path == "" {
		return nil, badParam("%s:// needs a database, as in %[1]s://host/shop", u.Scheme)
	}
	// The password stays out of this text, and the driver's errors stay out of ours. They quote
	// the value, which after a mistyped separator may run on into a password.
	dsn := "/?multiStatements=true"
	config, err := gomysql.ParseDSN(dsn)
	if err != nil {
		return nil, err
	}
	for _, name := range driverParams {
		if value, given := u.Params[name]; given {
			dsn += "&" + name + "=" + url.QueryEscape(value)
			if config, err = gomysql.ParseDSN(dsn); err != nil {
				return nil, badParam("the driver does not take %s for %s", redact.Quote(value), name)
			}
		}
	}
	if config.MaxAllowedPacket > 0 && config.MaxAllowedPacket < minPacket {
		return nil, badParam("maxAllowedPacket is unsafe under %d, since a batch with large results could not be recorded", minPacket)
	}
	config.User, config.Passwd, config.DBName = u.Username, u.Password, u.Path
	config.Logger = &gomysql.NopLogger{} // it would print each lost connection, which the call's error reports too
	return config, configureTLS(config, u)
}

// poolSizeOf also takes Prisma's name for it.
func poolSizeOf(u *backend.URL) (int, error) {
	byPrisma, err := positiveParam(u, "connection_limit", 0)
	if err != nil {
		return 0, err
	}
	size, err := positiveParam(u, "pool_max_conns", cmp.Or(byPrisma, maxBatches))
	if err == nil && byPrisma != 0 && byPrisma != size {
		return 0, badParam("pool_max_conns is given under two names, with different values")
	}
	return size, err
}

func positiveParam(u *backend.URL, name string, byDefault int) (int, error) {
	text, given := u.Params[name]
	if !given {
		return byDefault, nil
	}
	n, err := strconv.ParseInt(text, 10, 32)
	if err != nil || n <= 0 {
		return 0, badParam("%s is %s, and must be a positive whole number", name, redact.Quote(text))
	}
	return int(n), nil
}

func badParam(format string, args ...any) error {
	return fmt.Errorf("%w: store URL: %w", backend.ErrInvalid, fmt.Errorf(format, args...))
}
