package backend_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/dedup/dedup/backend"
	_ "github.com/dedup/dedup/backend/memory"
)

func ExampleOpen() {
	ctx := context.Background()
	store, err := backend.Open(ctx, "memory://")
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	for _, value := range []string{"first", "second"} {
		current, err := store.Create(ctx, "k", []byte(value), time.Minute)
		fmt.Println(string(current), err)
	}
	// Output:
	// first <nil>
	// first <nil>
}
