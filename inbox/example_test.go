package inbox_test

import (
	"context"
	"database/sql"
	"log"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	_ "github.com/jackc/pgx/v5/stdlib"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/inbox"
)

func ExampleInbox_Claim() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, "postgres://localhost/bank")
	if err != nil {
		log.Panic(err)
	}
	defer pool.Close()
	box := inbox.Pgx(pool)
	if err := box.CreateTable(ctx); err != nil {
		log.Panic(err)
	}

	err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		first, err := box.Claim(ctx, tx, dedup.Key("credit", "transfer-7"))
		if err != nil || !first {
			return err
		}
		_, err = tx.Exec(ctx, `UPDATE accounts SET balance = balance + 100 WHERE id = 1`)
		return err
	})
	if err != nil {
		log.Panic(err)
	}
}

func ExampleInbox_Once() {
	ctx := context.Background()
	db, err := sql.Open("pgx", "postgres://localhost/bank")
	if err != nil {
		log.Panic(err)
	}
	defer db.Close()
	box := inbox.SQL(db)

	ran, err := box.Once(ctx, dedup.Key("credit", "transfer-7"), func(ctx context.Context) error {
		_, err := box.Tx(ctx).ExecContext(ctx, `UPDATE accounts SET balance = balance + 100 WHERE id = 1`)
		return err
	})
	log.Println(ran, err)
}
