package dedupsarama_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/IBM/sarama"

	"github.com/dedup/dedup"
	_ "github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/mq/dedupsarama"
)

func ExampleConsume() {
	ctx := context.Background()
	guard, err := dedup.Open(ctx, "memory://") // in production, a store that all consumers share
	if err != nil {
		log.Panic(err)
	}
	defer guard.Close()
	brokers := []string{"localhost:9092"}
	client, err := sarama.NewClient(brokers, nil)
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()

	config := dedupsarama.Config{Name: "billing", DeadLetter: dedupsarama.DeadLetterTo(client, "orders.dead")}
	err = dedupsarama.Consume(ctx, guard, func(_ context.Context, m *sarama.ConsumerMessage) error {
		fmt.Printf("billing %s\n", m.Value)
		return nil
	}, config, dedupsarama.Group{Brokers: brokers, Topics: []string{"orders"}})
	if err != nil {
		log.Panic(err)
	}
}

func ExampleByPositionAndContent() {
	config := dedupsarama.Config{Name: "billing", ID: dedupsarama.ByPositionAndContent}

	fmt.Println(config.ID(&sarama.ConsumerMessage{
		Partition: 2, Offset: 7, Timestamp: time.UnixMilli(1700000000000), Key: []byte("key"), Value: []byte("value"),
	}))
	// Output: 2/7/f7524e15b5fed4694e45bb4431dc487e
}
