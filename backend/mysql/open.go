package mysql

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"time"

	gomysql "github.com/go-sql-driver/mysql"

	"github.com/dedup/dedup/backend"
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
	s := start(db, true)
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
	timeout    time.Duration // for each; the driver's own covers only the dial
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
	for _, config.Addr = range addrs {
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

func connectIfWritable(ctx context.Context, connector driver.Connector) (driver.Conn, error) {
	conn, err := connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	if _, err := conn.(driver.ExecerContext).ExecContext(ctx, checkWritable, nil); err != nil {
		_ = conn.Close()
		return nil, explain(err)
	}
	return conn, nil
}
