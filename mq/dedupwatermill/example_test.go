package dedupwatermill_test

import (
	"context"
	"fmt"
	"log"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"github.com/dedup/dedup"
	_ "github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/mq/dedupwatermill"
)

func ExampleMiddleware() {
	ctx := context.Background()
	guard, err := dedup.Open(ctx, "memory://")
	if err != nil {
		log.Fatal(err)
	}
	defer guard.Close()

	broker := gochannel.NewGoChannel(gochannel.Config{Persistent: true}, watermill.NopLogger{})
	poisonQueue, err := middleware.PoisonQueue(broker, "orders.dead")
	if err != nil {
		panic(err)
	}
	router := message.NewDefaultRouter(watermill.NopLogger{})
	router.AddMiddleware(poisonQueue, middleware.Recoverer, dedupwatermill.Middleware(guard, "billing"))
	router.AddHandler("charge", "orders", broker, "receipts", broker, func(order *message.Message) ([]*message.Message, error) {
		fmt.Println("charging the card for", order.UUID)
		return []*message.Message{message.NewMessage("receipt-1", nil)}, nil
	})
	go func() {
		if err := router.Run(ctx); err != nil {
			panic(err)
		}
	}()
	defer router.Close()

	receipts, err := broker.Subscribe(ctx, "receipts")
	if err != nil {
		panic(err)
	}
	for range 2 {
		if err := broker.Publish("orders", message.NewMessage("order-7", nil)); err != nil {
			panic(err)
		}
		receipt := <-receipts
		receipt.Ack()
		fmt.Println("published", receipt.UUID)
	}
	// Output:
	// charging the card for order-7
	// published receipt-1
	// published receipt-1
}
