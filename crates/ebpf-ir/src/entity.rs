//! Small index types, one for each kind of entity, and the table that they index.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

/// An index that names one entity of one kind.
pub trait Entity: Copy {
    /// The entity at `index`.
    fn new(index: usize) -> Self;
    /// The entity's position in its table.
    fn index(self) -> usize;
}

macro_rules! entities {
    ($($(#[$doc:meta])* $name:ident $prefix:literal,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u32);

        impl Entity for $name {
            fn new(index: usize) -> Self {
                Self(index as u32)
            }

            fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, concat!($prefix, "{}"), self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    )*};
}

entities! {
    /// A basic block of one function. It survives any reordering.
    BlockId "b",
    /// A function of one object.
    FuncId "fn",
    /// A section of one object.
    SectionId "sec",
    /// A symbol of one object.
    SymbolId "sym",
    /// A map of one object, as the kernel counts them. Zero is any map of which nothing is known.
    MapId "map",
    /// A source position of one object.
    LineId "line",
    /// A CO-RE relocation of one object. Equal relocations have equal ids.
    CoreId "core",
    /// A BTF type. Zero is `void`.
    TypeId "type",
}

/// Entities in the order of their creation. Removing one leaves the other ids valid.
///
/// Indexing with the id of a removed entity panics.
#[derive(Clone, Debug, PartialEq)]
pub struct Table<Id, T> {
    entries: Vec<Option<T>>,
    id: PhantomData<Id>,
}

impl<Id, T> Default for Table<Id, T> {
    fn default() -> Self {
        Self { entries: Vec::new(), id: PhantomData }
    }
}

impl<Id: Entity, T> Table<Id, T> {
    /// Adds an entity.
    pub fn push(&mut self, value: T) -> Id {
        self.entries.push(Some(value));
        Id::new(self.entries.len() - 1)
    }

    /// Removes an entity, if it is still there.
    pub fn remove(&mut self, id: Id) -> Option<T> {
        self.entries.get_mut(id.index())?.take()
    }

    /// The entity, unless it was removed or never existed.
    pub fn get(&self, id: Id) -> Option<&T> {
        self.entries.get(id.index())?.as_ref()
    }

    /// One more than the highest index ever given out: the length for a side table.
    pub fn id_bound(&self) -> usize {
        self.entries.len()
    }

    /// The entities that remain, with their ids.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (Id, &T)> {
        let entries = self.entries.iter().enumerate();
        entries.filter_map(|(index, entry)| Some((Id::new(index), entry.as_ref()?)))
    }

    /// The entities that remain, with their ids, for editing.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Id, &mut T)> {
        let entries = self.entries.iter_mut().enumerate();
        entries.filter_map(|(index, entry)| Some((Id::new(index), entry.as_mut()?)))
    }

    /// The entities that remain.
    pub fn values(&self) -> impl DoubleEndedIterator<Item = &T> {
        self.entries.iter().flatten()
    }
}

impl<Id: Entity, T> Index<Id> for Table<Id, T> {
    type Output = T;

    fn index(&self, id: Id) -> &T {
        self.entries[id.index()].as_ref().expect("the entity was removed")
    }
}

impl<Id: Entity, T> IndexMut<Id> for Table<Id, T> {
    fn index_mut(&mut self, id: Id) -> &mut T {
        self.entries[id.index()].as_mut().expect("the entity was removed")
    }
}
