package memory_test

import (
	"context"
	"fmt"
	"log"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/memory"
)

func ExampleNew() {
	store := memory.New(memory.Options{MaxEntries: 1})
	guard, err := dedup.New(store)
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	defer guard.Close()

	for _, key := range []string{"a", "a", "b"} {
		_, err := guard.Acquire(context.Background(), key)
		fmt.Println(err)
	}
	// Output:
	// <nil>
	// dedup: duplicate
	// dedup: store unavailable: memory: store is full at 1 live records
}
