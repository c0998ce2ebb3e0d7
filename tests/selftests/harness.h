/* What the edited runner and skeletons call. It comes before their own headers, so it includes none. */

/* The bytes of an object in the working directory. They stay valid. */
const void *read_object(const char *path, __SIZE_TYPE__ *size);

/* True in a new process, which is to run the test and exit. False in the caller, once that has ended. */
int fork_for_test(const char *name);
