package mysql

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"time"

	gomysql "github.com/go-sql-driver/mysql"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/internal/tlsparams"
	"github.com/dedup/dedup/internal/redact"
)

func init() {
	backend.Register("mysql", open, params...)
	backend.Register(tlsScheme, open, params...)
}

func open(ctx context.Context, u *backend.URL) (backend.Store, error) {
	hosts, err := hostsOf(u)
	if err != nil {
		return nil, err
	}
	conns, err := poolSizeOf(u)
	if err != nil {
		return nil, err
	}
	db := sql.OpenDB(hosts)
	db.SetMaxOpenConns(conns)
	db.SetMaxIdleConns(conns)
	s := &Store{ownsDB: true}
	s.start(db)
	// This creates the tables if need be, and shows that the user may write to them.
	if _, err := s.Fence(ctx, "open", []byte("nobody's")); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// hosts is a [driver.Connector] to the first of several servers that takes writes.
type hosts struct {
	addrs      []string
	connectors []driver.Connector
	timeout    time.Duration // to connect to one server; the driver's own timeout covers only the dial
}

func hostsOf(u *backend.URL) (*hosts, error) {
	addrs, err := u.Addrs(3306)
	if err != nil {
		return nil, err
	}
	config, err := configOf(u)
	if err != nil {
		return nil, err
	}
	seconds, err := positiveParam(u, "connect_timeout", 3)
	if err != nil {
		return nil, err
	}
	h := &hosts{addrs: addrs, timeout: time.Duration(seconds) * time.Second}
	for _, addr := range addrs {
		config.Addr = addr
		connector, err := gomysql.NewConnector(config) // which makes a copy
		if err != nil {
			return nil, badParam("%w", err)
		}
		h.connectors = append(h.connectors, connector)
	}
	return h, nil
}

func (h *hosts) Driver() driver.Driver { return h.connectors[0].Driver() }

func (h *hosts) Connect(ctx context.Context) (driver.Conn, error) {
	var reasons []error
	for i, connector := range h.connectors {
		attempt, cancel := context.WithTimeout(ctx, h.timeout)
		conn, err := connectIfWritable(attempt, connector)
		cancel()
		if err == nil {
			return conn, nil
		}
		reasons = append(reasons, fmt.Errorf("connecting to %s: %w", h.addrs[i], err))
	}
	return nil, errors.Join(reasons...)
}

var (
	// driverParams go to the driver as they are.
	driverParams = []string{
		"allowCleartextPasswords", "allowFallbackToPlaintext", "allowNativePasswords", "allowOldPasswords", "checkConnLiveness",
		"compress", "connectionAttributes", "maxAllowedPacket", "multiStatements", "readTimeout", "serverPubKey", "tls", "writeTimeout",
	}

	// ignoredParams are for an application's own queries. They are accepted so that the application can share its URL
	// with the store. They are not passed on, since the store must behave the same whatever they say.
	ignoredParams = []string{
		"allowAllFiles", "charset", "clientFoundRows", "collation", "columnsWithAlias", "interpolateParams", "loc", "parseTime",
		"rejectReadOnly", "timeTruncate", "tinyInt1IsBool",
		"autocommit", "innodb_lock_wait_timeout", "max_execution_time", "max_statement_time", "sql_mode", "time_zone",
		"transaction_isolation", "tx_isolation", "wait_timeout",
		"pool_timeout", "reconnect", "socket_timeout", // Prisma's and Rails's; the Guard's timeout and retries do their work
	}

	// ownParams are read by this package.
	ownParams = []string{"connect_timeout", "connection_limit", "pool_max_conns", "ssl", "ssl-mode", "sslaccept"}

	params = slices.Concat(ownParams, tlsparams.Names, driverParams, ignoredParams)
)

// configOf returns the driver's configuration, except for the address.
func configOf(u *backend.URL) (*gomysql.Config, error) {
	if u.Path == "" {
		return nil, badParam("%s:// needs a database, as in %[1]s://host/shop", u.Scheme)
	}
	// The password stays out of this DSN. The driver's errors stay out of ours, because they quote
	// the parameter's value, which after a mistyped separator may include a password.
	dsn := "/?multiStatements=true"
	config, err := gomysql.ParseDSN(dsn)
	if err != nil {
		return nil, err
	}
	for _, name := range driverParams {
		if value, given := u.Params[name]; given {
			dsn += "&" + name + "=" + url.QueryEscape(value)
			config, err = gomysql.ParseDSN(dsn)
			if err != nil {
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

// poolSizeOf reads pool_max_conns, or connection_limit, which is Prisma's name for it.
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
