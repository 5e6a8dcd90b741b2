package postgres_test

import (
	"context"
	"fmt"
	"log"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/postgres"
)

// This needs PostgreSQL on localhost.
func ExampleNew() {
	pool, err := pgxpool.New(context.Background(), "postgres://localhost/shop")
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()
	store := postgres.New(pool, postgres.Options{})
	defer store.Close()

	guard, err := dedup.New(store)
	if err != nil {
		log.Print(err)
		return
	}
	defer guard.Close()
	fmt.Println(guard.Ping(context.Background()))
}
