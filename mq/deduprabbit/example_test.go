package deduprabbit_test

import (
	"context"
	"fmt"
	"log"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/dedup/dedup"
	_ "github.com/dedup/dedup/backend/redis"
	"github.com/dedup/dedup/mq/deduprabbit"
)

func ExampleConsume() {
	ctx := context.Background()
	guard, err := dedup.Open(ctx, "redis://localhost:6379")
	if err != nil {
		log.Panic(err)
	}
	defer guard.Close()
	conn, err := amqp.Dial("amqp://guest:guest@localhost:5672")
	if err != nil {
		log.Panic(err)
	}
	defer conn.Close()

	// The queue must have a dead-letter exchange.
	err = deduprabbit.Consume(ctx, guard, conn, "orders", func(_ context.Context, d amqp.Delivery) error {
		fmt.Printf("billing %s\n", d.Body)
		return nil
	}, deduprabbit.Config{Name: "billing", DeadLetter: deduprabbit.RejectToDLX})
	if err != nil {
		log.Panic(err)
	}
}
