package inbox

import (
	"context"
	"database/sql"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// SQL returns the inbox in a PostgreSQL database, through database/sql with any driver.
func SQL(db *sql.DB) *Inbox[*sql.Tx] { return &Inbox[*sql.Tx]{sqlDatabase{db}} }

type sqlDatabase struct{ db *sql.DB }

func (d sqlDatabase) begin(ctx context.Context) (*sql.Tx, error) { return d.db.BeginTx(ctx, nil) }

func (sqlDatabase) exec(ctx context.Context, tx *sql.Tx, statement string, args ...any) (int64, error) {
	result, err := tx.ExecContext(ctx, statement, args...)
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}

func (sqlDatabase) commit(_ context.Context, tx *sql.Tx) error { return tx.Commit() }

// If a rollback fails, the driver drops the connection, which has the same effect.
func (sqlDatabase) rollBack(_ context.Context, tx *sql.Tx) { _ = tx.Rollback() }

// Pgx returns the inbox in a PostgreSQL database, through pgx.
func Pgx(pool *pgxpool.Pool) *Inbox[pgx.Tx] { return &Inbox[pgx.Tx]{pgxDatabase{pool}} }

type pgxDatabase struct{ pool *pgxpool.Pool }

func (d pgxDatabase) begin(ctx context.Context) (pgx.Tx, error) { return d.pool.Begin(ctx) }

func (pgxDatabase) exec(ctx context.Context, tx pgx.Tx, statement string, args ...any) (int64, error) {
	tag, err := tx.Exec(ctx, statement, args...)
	return tag.RowsAffected(), err
}

func (pgxDatabase) commit(ctx context.Context, tx pgx.Tx) error { return tx.Commit(ctx) }

func (pgxDatabase) rollBack(ctx context.Context, tx pgx.Tx) { _ = tx.Rollback(ctx) }
