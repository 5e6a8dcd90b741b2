package dedupkafka_test

import (
	"context"
	"fmt"
	"log"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/dedup/dedup"
	_ "github.com/dedup/dedup/backend/redis"
	"github.com/dedup/dedup/mq/dedupkafka"
)

func ExampleConsume() {
	ctx := context.Background()
	guard, err := dedup.Open(ctx, "redis://localhost:6379")
	if err != nil {
		log.Panic(err)
	}
	defer guard.Close()
	brokers := kgo.SeedBrokers("localhost:9092")
	producer, err := kgo.NewClient(brokers)
	if err != nil {
		log.Panic(err)
	}
	defer producer.Close()

	err = dedupkafka.Consume(ctx, guard, func(_ context.Context, r *kgo.Record) error {
		fmt.Printf("billing %s\n", r.Value)
		return nil
	}, dedupkafka.Config{Name: "billing", DeadLetter: dedupkafka.DeadLetterTo(producer, "orders.dead")}, brokers, kgo.ConsumeTopics("orders"))
	if err != nil {
		log.Panic(err)
	}
}
