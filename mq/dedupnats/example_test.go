package dedupnats_test

import (
	"context"
	"fmt"
	"log"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/dedup/dedup"
	_ "github.com/dedup/dedup/backend/redis"
	"github.com/dedup/dedup/mq/dedupnats"
)

func ExampleConsume() {
	ctx := context.Background()
	guard, err := dedup.Open(ctx, "redis://localhost:6379")
	if err != nil {
		log.Panic(err)
	}
	defer guard.Close()
	conn, err := nats.Connect(nats.DefaultURL)
	if err != nil {
		log.Panic(err)
	}
	defer conn.Close()
	js, err := jetstream.New(conn)
	if err != nil {
		log.Panic(err)
	}
	orders, err := js.CreateOrUpdateConsumer(ctx, "orders", jetstream.ConsumerConfig{Durable: "billing"})
	if err != nil {
		log.Panic(err)
	}

	err = dedupnats.Consume(ctx, guard, orders, func(_ context.Context, msg jetstream.Msg) error {
		fmt.Printf("billing %s\n", msg.Data())
		return nil
	}, dedupnats.Config{Name: "billing", DeadLetter: dedupnats.DeadLetterTo(js, "dead.orders")})
	if err != nil {
		log.Panic(err)
	}
}
