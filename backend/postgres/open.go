package postgres

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/internal/reach"
	"github.com/dedup/dedup/internal/param"
)

func init() {
	backend.Register("postgres", open, param.Any)
	backend.Register("postgresql", open, param.Any)
}

func open(ctx context.Context, u *backend.URL) (backend.Store, error) {
	config, err := configOf(u)
	if err != nil {
		return nil, err
	}
	connected, hangUp := context.WithCancel(context.Background())
	s := &Store{hangUp: hangUp}
	config.ConnConfig.DialFunc = dialUntil(connected, config.ConnConfig.DialFunc)
	config.ConnConfig.OnNotice = s.noteWarning
	pool, err := pgxpool.NewWithConfig(context.WithoutCancel(ctx), config)
	if err != nil {
		return nil, err
	}
	s.start(pool)
	// This creates the table if need be, and shows that the user may delete from it.
	if _, err := s.Get(ctx, "open"); err != nil {
		return nil, errors.Join(blameSettings(err), s.Close())
	}
	return s, nil
}

// blameSettings turns a refusal of the session's settings into [backend.ErrInvalid], since no retry will help.
func blameSettings(err error) error {
	refusal, ok := errors.AsType[*pgconn.PgError](err)
	if !ok || !errors.As(err, new(*pgconn.ConnectError)) {
		return err
	}
	switch refusal.Code {
	case "42704", "22023", "55P02", "42601", "42602": // unknown, bad value, fixed, bad switch in options, bad name
	case "42501": // also for a user who may not connect at all
		if !strings.HasPrefix(refusal.Routine, "set_config") {
			return err
		}
	case "08P01": // PgBouncer has this one code for all of its errors
		if !strings.Contains(refusal.Message, "unsupported startup parameter") {
			return err
		}
	default:
		return err
	}
	return fmt.Errorf("%w: the server refuses a setting: %w", backend.ErrInvalid, refusal)
}

// dialUntil makes connections that are cut when life ends, also while they are being made.
func dialUntil(life context.Context, dial pgconn.DialFunc) pgconn.DialFunc {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(life, cancel)()
		conn, err := dial(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return reach.Tie(life, conn), nil
	}
}

// Audit implements [backend.Auditor]. It reports commits that are not synced to disk or that skip the
// synchronous standby, and a table that is open to a public API, which are severe, and the lack of such a standby.
func (s *Store) Audit(ctx context.Context) (findings []backend.Finding, err error) {
	err = s.withConn(ctx, func(conn *pgxpool.Conn) (err error) {
		findings, err = audit(ctx, conn)
		return err
	})
	return findings, err
}

func audit(ctx context.Context, conn *pgxpool.Conn) ([]backend.Finding, error) {
	rows, _ := conn.Query(ctx, `
		SELECT 'fsync is off, so a crash can lose acknowledged records', true
		WHERE current_setting('fsync') = 'off'
		UNION ALL
		SELECT format('the role %1$s of a public API can reach the records; run REVOKE ALL ON dedup_records, dedup_fences FROM %1$s', rolname), true
		FROM pg_roles WHERE rolname IN ('anon', 'authenticated') AND rolname <> current_user
			AND has_table_privilege(rolname, to_regclass('dedup_records'), 'SELECT, INSERT, UPDATE, DELETE')
		UNION ALL
		SELECT 'synchronous_commit is local, so commits wait for no standby, and a failover can lose acknowledged records',
			current_setting('synchronous_standby_names') <> ''
		WHERE current_setting('synchronous_commit') = 'local'
		UNION ALL
		SELECT 'synchronous_standby_names is empty, so a failover can lose acknowledged records', false
		WHERE current_setting('synchronous_standby_names') = ''`) // the error comes with the rows
	return pgx.CollectRows(rows, pgx.RowToStructByPos[backend.Finding])
}
